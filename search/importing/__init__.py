"""Makes architectures of other people's models: PyG modules, DGCNN checkpoints, and GCoDE's twelve-slot encoding."""
