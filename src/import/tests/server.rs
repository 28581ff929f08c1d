//! A hub on the loopback interface, whose answers a test can spoil.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::json;
use sha2::Digest;

use super::checkpoint::Files;
use crate::system::hex;

pub const REPOSITORY: &str = "owner/model";
const ENTRIES_PER_PAGE: usize = 2;

#[derive(Clone, Default)]
pub struct Request {
    pub target: String,
    pub from: usize,
    pub authorization: Option<String>,
}

impl Request {
    pub fn file(&self) -> Option<String> {
        let path = self.target.split_once("/resolve/main/")?.1;
        Some(percent_encoding::percent_decode_str(path).decode_utf8_lossy().into())
    }
}

pub struct Reply {
    pub status: u16,
    pub header: String,
    pub body: Vec<u8>,
    /// The connection is dropped after this much of the body.
    pub sent: usize,
}

impl Reply {
    pub fn new(status: u16, header: String, body: &[u8]) -> Reply {
        Reply { status, header, body: body.to_vec(), sent: usize::MAX }
    }
}

pub struct Server {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn new(mut answer: impl FnMut(&Request) -> Reply + Send + 'static) -> Server {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Server { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = server.requests.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let request = read(&stream);
                requests.lock().unwrap().push(request.clone());
                let Reply { status, header, body, sent } = answer(&request);
                let headers = [format!("content-length: {}", body.len()), header].join("\r\n");
                let head = format!("HTTP/1.1 {status} -\r\nconnection: close\r\n{}\r\n\r\n", headers.trim_end());
                stream.write_all(&[head.as_bytes(), &body[..sent.min(body.len())]].concat()).ok();
            }
        });
        server
    }

    /// Those since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn read(stream: &TcpStream) -> Request {
    let mut request = Request::default();
    for line in BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()) {
        match line.split_once(' ').unwrap() {
            ("GET", rest) => request.target = rest.trim_end_matches(" HTTP/1.1").into(),
            ("range:", range) => {
                request.from = range.trim_start_matches("bytes=").trim_end_matches('-').parse().unwrap()
            }
            ("authorization:", value) => request.authorization = Some(value.into()),
            _ => {}
        }
    }
    request
}

/// What the real hub answers: a listing in pages, with Git's hash for JSON and SHA-256 for the rest, or a range.
pub fn honest(files: &Files, request: &Request) -> Reply {
    if let Some(name) = request.file() {
        let (data, from) = (&files[&name], request.from);
        let range = format!("content-range: bytes {from}-{}/{}", data.len() - 1, data.len());
        return if from == 0 { Reply::new(200, String::new(), data) } else { Reply::new(206, range, &data[from..]) };
    }
    let entry = |(path, data): (&String, &Vec<u8>)| {
        let oid = hex(&sha1::Sha1::digest([format!("blob {}\0", data.len()).as_bytes(), data].concat()));
        let lfs = (!path.ends_with(".json")).then(|| json!({"oid": hex(&sha2::Sha256::digest(data))}));
        json!({"type": "file", "path": path, "size": data.len(), "oid": oid, "lfs": lfs})
    };
    let first = request.target.split_once("cursor=").map_or(0, |(_, cursor)| cursor.parse().unwrap());
    let mut page: Vec<_> = files.iter().skip(first).take(ENTRIES_PER_PAGE).map(entry).collect();
    page.push(json!({"type": "directory", "path": format!("folder-{first}-Q4_0.gguf")}));
    let next = first + ENTRIES_PER_PAGE;
    let link = format!("link: </api/models/{REPOSITORY}/tree/main?cursor={next}>; rel=\"next\"");
    Reply::new(200, if next < files.len() { link } else { String::new() }, json!(page).to_string().as_bytes())
}
