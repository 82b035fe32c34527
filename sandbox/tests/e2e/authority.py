"""A private certificate authority with an intermediate, made by the openssl command."""

import subprocess


class Authority:
    def __init__(self, folder):
        self.folder = folder
        self.root = self._sign("root", None, "basicConstraints=critical,CA:TRUE", "keyUsage=keyCertSign")
        self.middle = self._sign("middle", "root", "basicConstraints=critical,CA:TRUE", "keyUsage=keyCertSign")

    def _sign(self, name, issuer, *extensions):
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
        command += ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        command += ["-CA", f"{issuer}.pem", "-CAkey", f"{issuer}.key"] if issuer else []
        command += [f"-addext={extension}" for extension in extensions]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True)
        return self.folder / f"{name}.pem"

    def issue(self, name, hosts="IP:127.0.0.1,DNS:localhost"):
        """The paths of the certificate with its chain, and of its key."""
        chain = self._sign(name, "middle", "basicConstraints=CA:FALSE", f"subjectAltName={hosts}")
        chain.write_text(chain.read_text() + self.middle.read_text())
        return chain, chain.with_suffix(".key")
