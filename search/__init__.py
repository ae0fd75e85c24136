"""Makes and judges architectures. Only this package needs torch."""
