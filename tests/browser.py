"""A real Chromium, driven through its DevTools pipe as a reader would drive it."""

import base64
import json
import os
import subprocess
from itertools import count

from tests.support import eventually, require_programs

_QUIET = "gpu quic background-networking component-update sync"


class Browser:
    def __init__(self, folder):
        require_programs("chromium")
        self._folder, self._numbers, self._received, self._session = folder, count(1), b"", None
        self.errors = []
        flags = [f"--disable-{name}" for name in _QUIET.split()] + ["--no-sandbox"] * (os.geteuid() == 0)
        flags += [
            "--headless",
            "--no-first-run",
            "--remote-debugging-pipe",
            f"--user-data-dir={folder}/profile",
        ]
        # It reads descriptor 3 and writes 4.
        command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 <&- >/dev/null 2>&1', "sh", *flags]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.call("Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"])
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)["sessionId"]
        self.call("Runtime.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()  # It exits when its input ends.

    def call(self, method, **params):
        request = {"id": next(self._numbers), "method": method, "params": params}
        request |= {"sessionId": self._session} if self._session else {}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while True:
            while b"\0" not in self._received:
                more = self._process.stdout.read(1 << 20)
                assert more, "Chromium has exited"
                self._received += more
            text, _, self._received = self._received.partition(b"\0")
            message = json.loads(text)
            if message.get("method") == "Runtime.exceptionThrown":
                self.errors.append(message["params"])
            if message.get("id") == request["id"]:
                assert "error" not in message and not self.errors, (message, self.errors)
                return message["result"]

    def open(self, html, fragment="", *, scheme="light", size=(1400, 800)):
        (path := self._folder / f"{next(self._numbers)}.html").write_bytes(html)
        width, height = size
        self.call(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.call("Page.navigate", url=path.as_uri() + fragment)
        loaded = f"location.pathname.endsWith('/{path.name}') && document.readyState === 'complete'"
        eventually(lambda: self.evaluate(loaded), "the page has loaded")
        return self

    def evaluate(self, expression):
        """Once the page has been drawn again."""
        script = f"new Promise(requestAnimationFrame).then(() => ({expression}))"
        result = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def each(self, selector, expression):
        """The expression's value for each element `e`."""
        return self.evaluate(
            f"[...document.querySelectorAll({json.dumps(selector)})].map((e) => {expression})"
        )

    def texts(self, selector):
        return self.each(selector, "e.textContent")

    def readable(self, selector):
        """The texts that are whole on the screen, with nothing over either end."""
        whole = """{
            const box = e.getBoundingClientRect(), middle = box.top + box.height / 2;
            const onTop = [box.left + 3, box.right - 3].every((x) => e.contains(document.elementFromPoint(x, middle)));
            return onTop && e.scrollWidth <= e.clientWidth + 1 ? e.textContent : null;
        }"""
        return [text for text in self.each(selector, whole) if text is not None]

    def click(self, selector):
        box = self.each(selector, "e.getBoundingClientRect().toJSON()")[0]
        place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in "mousePressed", "mouseReleased":
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def press(self, *keys):
        for key in keys:
            for kind in "keyDown", "keyUp":
                self.call("Input.dispatchKeyEvent", type=kind, key=key)

    def type(self, selector, text):
        self.each(selector, "{ e.focus(); e.select(); }")
        self.call("Input.insertText", text=text)

    def screenshot(self):
        self.evaluate("0")
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])
