//! The chat page, whose files are served as they are written.

use hyper::header::CONTENT_SECURITY_POLICY;

use super::response::{self, Content, Response};

/// Whatever a model writes, the page can load nothing and reach nothing but this server.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

pub struct File {
    path: &'static str,
    media_type: &'static str,
    text: &'static str,
}

static FILES: [File; 8] = [
    File { path: "/", media_type: "text/html; charset=utf-8", text: include_str!("index.html") },
    File { path: "/style.css", media_type: "text/css; charset=utf-8", text: include_str!("style.css") },
    File { path: "/main.js", media_type: SCRIPT, text: include_str!("main.js") },
    File { path: "/client.js", media_type: SCRIPT, text: include_str!("client.js") },
    File { path: "/images.js", media_type: SCRIPT, text: include_str!("images.js") },
    File { path: "/markdown.js", media_type: SCRIPT, text: include_str!("markdown.js") },
    File { path: "/storage.js", media_type: SCRIPT, text: include_str!("storage.js") },
    File { path: "/view.js", media_type: SCRIPT, text: include_str!("view.js") },
];

pub fn find(path: &str) -> Option<&'static File> {
    FILES.iter().find(|file| file.path == path)
}

impl File {
    pub fn response(&self) -> Response {
        let mut response = response::of(self.media_type, Content::Whole(self.text.into()));
        response.headers_mut().insert(CONTENT_SECURITY_POLICY, response::constant(POLICY));
        response
    }
}
