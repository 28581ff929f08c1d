//! Starts a server, and speaks just enough HTTP to it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr};
use std::time::Duration;

use serde_json::Value;

use crate::support::{Scratch, TEMPLATE, command, signal, tiny};

/// Only a test that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(120);
pub const CHAT: &str = "/v1/chat/completions";

pub struct Server {
    child: Child,
    stderr: BufReader<ChildStderr>,
    pub port: u16,
}

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    head: String,
    pub body: String,
}

impl Server {
    pub fn start(model: &str, flags: &[&str]) -> Server {
        Server::with_key_variable(&tiny(model), flags, "")
    }

    pub fn with_key_variable(path: &str, flags: &[&str], key: &str) -> Server {
        let scratch = Scratch::new();
        let template = scratch.file("template", TEMPLATE);
        Server::as_it_is(path, &[&["--chat-template-file", &template], flags].concat(), key)
    }

    /// With the model's own template.
    pub fn as_it_is(path: &str, flags: &[&str], key: &str) -> Server {
        let mut serve = command(["serve", "-m", path, "-t", "1", "--port", "0"]);
        let mut child = serve.args(["-ngl", "0"]).args(flags).env("PUDU_API_KEY", key).spawn().unwrap();
        let mut stderr = BufReader::new(child.stderr.take().unwrap());
        let mut said = String::new();
        while !said.contains("listening on") {
            assert_ne!(stderr.read_line(&mut said).unwrap(), 0, "{said}");
        }
        let port = said.trim_end().rsplit(':').next().unwrap().parse().unwrap();
        Server { child, stderr, port }
    }

    pub fn send(&self, bytes: &str) -> TcpStream {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(bytes.as_bytes()).unwrap();
        stream
    }

    /// HTTP/1.0, so that a stream comes without chunks and ends with its connection.
    pub fn begin(&self, line: &str, headers: &[&str], body: &str) -> TcpStream {
        let host = if headers.iter().any(|header| header.starts_with("Host:")) { "" } else { "Host: localhost\r\n" };
        let headers: String = headers.iter().flat_map(|header| [header, "\r\n"]).collect();
        self.send(&format!("{line} HTTP/1.0\r\n{host}{headers}Content-Length: {}\r\n\r\n{body}", body.len()))
    }

    pub fn ask(&self, line: &str, headers: &[&str]) -> Response {
        Response::read(self.begin(line, headers, ""))
    }

    pub fn begin_post(&self, path: &str, body: &Value) -> TcpStream {
        self.begin(&format!("POST {path}"), &[], &body.to_string())
    }

    pub fn post(&self, path: &str, body: &Value) -> Response {
        Response::read(self.begin_post(path, body))
    }

    /// Waits until all threads sleep, and none has used a tick of the processor for a while.
    pub fn wait_until_idle(&self) {
        const QUIET: Duration = Duration::from_millis(300);
        let sample = || -> Vec<[String; 3]> {
            let threads = std::fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap();
            let stats = threads.filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("stat")).ok());
            let field = |stat: &str, index| stat.rsplit(") ").next().unwrap().split(' ').nth(index).unwrap().into();
            // The state, the user time and the system time.
            stats.map(|stat| [0, 11, 12].map(|index| field(&stat, index))).collect()
        };
        let is_idle = |_| {
            let before = sample();
            std::thread::sleep(QUIET);
            before.iter().all(|[state, ..]| state == "S") && before == sample()
        };
        assert!((0..PATIENCE.as_millis() / QUIET.as_millis()).any(is_idle), "the server stays busy");
    }

    /// Sends SIGTERM, and returns the exit status and all that was printed since it began to listen.
    pub fn terminate(&mut self) -> (Option<i32>, String) {
        signal(self.child.id(), "TERM");
        let mut said = String::new();
        self.stderr.read_to_string(&mut said).unwrap();
        self.child.stdout.take().unwrap().read_to_string(&mut said).unwrap();
        (self.child.wait().unwrap().code(), said)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

/// Waits for the first byte of the response, and leaves it there.
pub fn started(stream: TcpStream) -> TcpStream {
    assert_eq!(stream.peek(&mut [0]).unwrap(), 1);
    stream
}

impl Response {
    pub fn read(mut stream: TcpStream) -> Response {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").expect(&text);
        Response { status: head.split(' ').nth(1).unwrap().parse().unwrap(), head: head.into(), body: body.into() }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{self:?}");
        serde_json::from_str(&self.body).unwrap()
    }

    /// The data of each server-sent event.
    pub fn events(&self) -> Vec<&str> {
        self.body.split_terminator("\n\n").map(|event| event.strip_prefix("data: ").expect(event)).collect()
    }

    #[track_caller]
    pub fn is_refusal(&self, status: u16, code: &str) {
        let body: Value = serde_json::from_str(&self.body).expect(&self.body);
        assert_eq!((self.status, body["error"]["code"].as_str()), (status, Some(code)), "{self:?}");
    }
}
