"""A real sshd on loopback, behind which each host alias is a machine with a home folder of its own."""

import getpass
import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from support import needs
from support.bundles import execute, output_of
from support.link import eventually, free_address

HOSTS = ("server", "pi-a", "pi-b")


@contextmanager
def machines(folder):
    """Gives the ssh configuration. A `wrapper` script in a home folder runs each command there."""
    needs.root()
    program, port = needs.program("sshd"), free_address().rpartition(":")[2]
    Path("/run/sshd").mkdir(exist_ok=True)
    for key in ("host", "user"):
        output_of("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nPidFile none\n"
        "StrictModes no\nPasswordAuthentication no\nAcceptEnv MACHINE\nKexAlgorithms curve25519-sha256\n"
        f"SetEnv HOME={folder}\n"
        'ForceCommand export HOME="$MACHINE"; cd; echo welcome; exec sh wrapper sh -c "$SSH_ORIGINAL_COMMAND"\n'
    )
    aliases = "".join(f"Host {host}\nSetEnv MACHINE={folder / host}\n" for host in HOSTS)
    (folder / "config").write_text(
        f"Host offline\nPort {free_address().rpartition(':')[2]}\n{aliases}Host *\nHostName 127.0.0.1\nPort {port}\n"
        f"User {getpass.getuser()}\nIdentityFile {folder}/user\nUserKnownHostsFile {folder}/known\n"
    )
    for host in HOSTS:
        (folder / host).mkdir()
        (folder / host / "wrapper").write_text('exec "$@"')
    with subprocess.Popen([program, "-D", "-f", folder / "sshd_config", "-E", folder / "log"]) as process:
        try:
            eventually(lambda: execute("ssh", "-F", folder / "config", "server", "true").returncode == 0)
            yield folder / "config"
        finally:
            process.kill()
            for path in Path("/proc").glob("[0-9]*/cmdline"):  # the servers that were started there
                with suppress(OSError):
                    if os.fsencode(folder / "server") in path.read_bytes():
                        os.kill(int(path.parent.name), signal.SIGKILL)
