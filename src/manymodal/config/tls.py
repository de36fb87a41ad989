"""The certificate and key for HTTPS."""

import ssl
from pathlib import Path
from typing import NoReturn

from manymodal.core.errors import LoadError


def check_certificate(certificate: Path | None, key: Path | None) -> None:
    """The server would find a fault in them only once the models had been loaded."""

    def refuse_password() -> NoReturn:
        raise LoadError(f"The key in {key or certificate} is encrypted. Remove its password with openssl pkey.")

    if certificate is None:
        if key:
            raise LoadError("--ssl-keyfile needs --ssl-certfile too.")
        return
    files = f"{certificate} and {key}" if key else str(certificate)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise LoadError(f"The key in {key or certificate} is not that of the certificate {certificate}.") from error
        needed = "HTTPS needs a certificate (--ssl-certfile) and its key (--ssl-keyfile) in PEM format"
        raise LoadError(f"{needed}, which were not found in {files}.") from error
    except OSError as error:
        raise LoadError(f"{files} cannot be read: {error.strerror}.") from error
