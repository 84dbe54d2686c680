"""Put a document or a JSON object into the running cell's output."""

import json
import sys

from ..probes.shell import Shell
from ..results import as_json
from ..views import html, text
from ..views.document import Document


def show(shell: Shell, document: Document) -> None:
    plain = text.render(document)
    if getattr(shell, "kernel", None) is None:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(plain.encode(encoding, "replace").decode(encoding), flush=True)
    else:
        shell.display_pub.publish({"text/plain": plain, "text/html": html.render(document)})


def print_json(result: object) -> None:
    print(json.dumps(as_json(result)), flush=True)
