"""A real, headless Firefox, driven by its own Marionette protocol, which needs no driver."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager

CONTROL = "\ue009"


class Firefox:
    def __init__(self, connection, downloads):
        self._stream, self.downloads = connection.makefile("rwb"), downloads
        self._receive()  # its greeting
        self.ask("NewSession")

    def ask(self, command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, answer = self._receive()
        assert error is None, error
        return answer.get("value")

    def _receive(self):
        length = b""
        while (digit := self._stream.read(1)).isdigit():
            length += digit
        return json.loads(self._stream.read(int(length)))

    def evaluate(self, expression):
        return self.ask("ExecuteScript", script=f"return {expression}", args=[])

    def act(self, command, selector, **parameters):
        (element,) = self.ask("FindElement", using="css selector", value=selector).values()
        self.ask(command, id=element, **parameters)

    def paste(self):
        """As a user would, into another page."""
        page = self.downloads.with_name("paste.html")
        page.write_text("<textarea onpaste=\"dataset.text = event.clipboardData.getData('text')\">")
        self.ask("Navigate", url=page.as_uri())
        self.act("ElementSendKeys", "textarea", text=f"{CONTROL}v")
        return self.evaluate("document.querySelector('textarea').dataset.text")


def until(look, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (found := look()):
        assert time.monotonic() < deadline, "Firefox did not get there in time"
        time.sleep(0.05)
    return found


@contextmanager
def open_firefox(program, folder):
    preferences = {
        "marionette.port": 0,
        "network.dns.disabled": True,  # so that it reaches none of its maker's servers
        "browser.download.folderList": 2,
        "browser.download.dir": str(folder / "downloads"),
        "browser.download.alwaysOpenPanel": False,
    }
    (folder / "downloads").mkdir()
    lines = (f'user_pref("{name}", {json.dumps(value)});\n' for name, value in preferences.items())
    (folder / "user.js").write_text("".join(lines))
    command = [program, "--headless", "--marionette", "--no-remote", "--profile", folder]
    home, port_file = os.environ | {"HOME": str(folder)}, folder / "MarionetteActivePort"
    with subprocess.Popen(command, env=home, start_new_session=True) as process:
        try:
            port = int(until(lambda: port_file.exists() and port_file.read_text()))
            with socket.create_connection(("127.0.0.1", port), timeout=120) as connection:
                yield Firefox(connection, folder / "downloads")
        finally:
            os.killpg(process.pid, signal.SIGKILL)
