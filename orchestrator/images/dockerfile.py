"""Rendering a recipe as a Dockerfile."""

import re
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from orchestrator.config.hosts import ImageSettings
from orchestrator.errors import InputError
from orchestrator.images.recipe import Recipe
from orchestrator.locations import bundled
from orchestrator.text import read_text

CA_BUNDLE = "ca.pem"

_ADDRESS = re.compile(
    r"https?://([\w.~%!$&'()*+,;=:@-]+@)?([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[!-~]*)?", re.ASCII
)


def render(recipe: Recipe, settings: ImageSettings) -> str:
    """Render the Dockerfile. Only validated names from the user's settings reach it."""
    import jinja2

    index = checked_address(settings, "index_url")
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(bundled("images")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return templates.get_template(recipe.template).render(
        base=recipe.base,
        pip=recipe.image.pip,
        pins=recipe.image.pins,
        wheel=recipe.wheel and recipe.wheel.name,
        ca_bundle=settings.ca_bundle and CA_BUNDLE,
        plain_http_host=index.hostname if index and index.scheme == "http" else None,
    )


def checked_address(settings: ImageSettings, key: str) -> SplitResult | None:
    """The setting `index_url` or `proxy`. It may contain a password, so no message repeats it."""
    if not (address := getattr(settings, key)):
        return None
    if not _ADDRESS.fullmatch(address):
        raise InputError(
            f"`{key}` under [images] is not an address.",
            "Write it as https://USER:PASSWORD@HOST/PATH, with special characters as %XX.",
        )
    return urlsplit(str(address))


def context_files(recipe: Recipe, settings: ImageSettings) -> dict[str, Path]:
    """The files that the Dockerfile copies, by their names in it."""
    files = {recipe.wheel.name: recipe.wheel} if recipe.wheel else {}
    if bundle := settings.ca_bundle:
        certificates = read_text(bundle)
        if "PRIVATE KEY" in certificates:
            raise InputError(
                f"{bundle} holds a private key, which would be copied into the image.",
                "Give `ca_bundle` a file of certificates only.",
            )
        if "BEGIN CERTIFICATE" not in certificates:
            raise InputError(
                f"{bundle} holds no certificate in PEM form.",
                "Convert a DER file with: openssl x509 -inform der -in FILE",
            )
        files[CA_BUNDLE] = bundle
    return files
