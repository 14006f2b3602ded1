"""Receivers of alerts on loopback: a web server and a mail server."""

import email
import email.policy
import json
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.waiting import until

SECRET = "s3cr3t-T0KEN"


class _Served:
    def __enter__(self):
        self.port = self.server_address[1]
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class WebHook(_Served, ThreadingHTTPServer):
    """Answers with each of `statuses` in turn, then with 200, but only while `answers` is set."""

    def __init__(self, *statuses, headers=()):
        super().__init__(("127.0.0.1", 0), _Post)
        self.statuses, self.reply_headers = list(statuses), dict(headers)
        self.requests, self.alerts = [], []
        self.answers = threading.Event()
        self.answers.set()

    def __exit__(self, *_):
        self.answers.set()
        super().__exit__()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/hooks/{SECRET}?key={SECRET}"

    @property
    def events(self):
        return [alert["event"] for alert in self.alerts]

    def first(self, event):
        until(lambda: event in self.events, lambda: f"{event} among {self.alerts}")
        return self.alerts[self.events.index(event)]

    def handle_error(self, *_):
        """A sender that has been killed reads no answer."""


class _Post(BaseHTTPRequestHandler):
    def do_POST(self):
        hook = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = hook.statuses.pop(0) if hook.statuses else 200
        hook.requests.append((self.path, self.headers, body))
        if status == 200:
            hook.alerts.append(body)
        hook.answers.wait()
        self.send_response(status)
        for name, value in {"Content-Length": "0", **hook.reply_headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


class MailServer(_Served, socketserver.ThreadingTCPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Smtp)
        self.mails = []


class _Smtp(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                text = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.mails.append(email.message_from_bytes(text, policy=email.policy.SMTP))
            self.wfile.write(b"221 bye\r\n" if line.upper().startswith(b"QUIT") else b"250 ok\r\n")
