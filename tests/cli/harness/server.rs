//! An HTTP server on loopback. A test decides each response, down to where it breaks off.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

#[derive(Clone)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    /// The length of the body. A server's log keeps the length, but not the body.
    pub length: usize,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?;
        Some(value)
    }

    /// Returns the offset at which the `Range` header asks to start.
    pub fn range_start(&self) -> Option<usize> {
        self.header("range")?.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok()
    }

    /// Sends this request to the server at `address`, and returns its response.
    pub fn forward(&self, address: &str) -> Vec<u8> {
        self.send(address, &self.body)
    }

    /// Sends half of the body, and hangs up.
    pub fn forward_half(&self, address: &str) {
        self.send(address, &self.body[..self.body.len() / 2]);
    }

    fn without_body(&self) -> Self {
        Self {
            method: self.method.clone(),
            path: self.path.clone(),
            headers: self.headers.clone(),
            body: Vec::new(),
            length: self.length,
        }
    }

    fn send(&self, address: &str, body: &[u8]) -> Vec<u8> {
        let mut head = vec![format!("{} {} HTTP/1.1\r\nConnection: close", self.method, self.path)];
        head.extend(self.headers.iter().map(|(name, value)| format!("{name}: {value}")));
        let mut stream = TcpStream::connect(address).unwrap();
        let mut answer = Vec::new();
        stream.write_all(&[head.join("\r\n").as_bytes(), b"\r\n\r\n", body].concat()).ok();
        if body.len() < self.body.len() {
            stream.shutdown(std::net::Shutdown::Write).ok();
        }
        stream.read_to_end(&mut answer).ok();
        answer
    }

    fn read(stream: &TcpStream) -> Option<Self> {
        let mut reader = BufReader::new(stream);
        // A TLS handshake has no end of line to wait for.
        if !reader.fill_buf().ok()?.first()?.is_ascii_uppercase() {
            return None;
        }
        let mut lines =
            reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let request_line = lines.next()?;
        let headers = lines
            .filter_map(|line| {
                line.split_once(": ").map(|(name, value)| (name.into(), value.into()))
            })
            .collect();
        let mut words = request_line.split(' ').map(String::from);
        let mut request = Self {
            method: words.next()?,
            path: words.next()?,
            headers,
            body: Vec::new(),
            length: 0,
        };
        let length = request.header("content-length").map_or(0, |length| length.parse().unwrap());
        request.length = reader.take(length).read_to_end(&mut request.body).ok()?;
        Some(request)
    }
}

/// Builds a whole response. Truncate it to cut the connection.
pub fn response(status: u16, headers: &[(&str, &str)], body: &[u8]) -> Vec<u8> {
    let mut head =
        vec![format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {}", body.len())];
    head.extend(headers.iter().map(|(name, value)| format!("{name}: {value}")));
    [head.join("\r\n").as_bytes(), b"\r\n\r\n", body].concat()
}

/// Responds with `content`, or with the part of it that the request's `Range` asks for.
pub fn ranged(request: &Request, content: &[u8]) -> Vec<u8> {
    let Some(start) = request.range_start() else { return response(200, &[], content) };
    let range = format!("bytes {start}-{}/{}", content.len() - 1, content.len());
    response(206, &[("Content-Range", &range)], &content[start..])
}

pub struct Server {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    /// `answer` gets each request, and the number of requests before it.
    pub fn start(answer: impl Fn(&Request, usize) -> Vec<u8> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<_>>>::default();
        let answer = Arc::new(answer);
        let log = requests.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map_while(Result::ok) {
                let log = log.clone();
                let answer = answer.clone();
                std::thread::spawn(move || {
                    let request = Request::read(&stream)?;
                    let mut log = log.lock().unwrap();
                    let number = log.len();
                    log.push(request.without_body());
                    drop(log);
                    stream.write_all(&answer(&request, number)).ok()
                });
            }
        });
        Self { url, requests }
    }

    /// Serves the files under `folder`.
    pub fn from_folder(folder: std::path::PathBuf) -> Self {
        Self::start(move |request, _| {
            let path =
                percent_encoding::percent_decode_str(&request.path[1..]).decode_utf8().unwrap();
            std::fs::read(folder.join(&*path))
                .map_or_else(|_| response(404, &[], b""), |file| ranged(request, &file))
        })
    }

    /// Returns `HOST:PORT`.
    pub fn address(&self) -> &str {
        &self.url["http://".len()..]
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}
