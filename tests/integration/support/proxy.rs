//! An HTTP server on loopback that answers some requests itself, and passes the others on to the S3 server.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use super::S3;

/// Gives its URL. `answer` sees each request as text, and may give the status and body of the reply.
pub fn proxy(answer: impl Fn(&str) -> Option<(u16, String)> + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let answer = Arc::new(answer);
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let answer = answer.clone();
            std::thread::spawn(move || serve(client, answer.as_ref()));
        }
    });
    url
}

/// Each connection carries one request.
fn serve(mut client: TcpStream, answer: &dyn Fn(&str) -> Option<(u16, String)>) -> std::io::Result<()> {
    let mut reader = BufReader::new(client.try_clone()?);
    let mut head = String::new();
    while reader.read_line(&mut head)? > 2 {}
    let length = head.lines().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body)?;
    if let Some((status, text)) = answer(&format!("{head}{}", String::from_utf8_lossy(&body))) {
        return write!(
            client,
            "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{text}",
            text.len()
        );
    }
    let mut server = TcpStream::connect(S3.endpoint.trim_start_matches("http://"))?;
    write!(server, "{}\r\nconnection: close\r\n\r\n", head.trim_end())?;
    server.write_all(&body)?;
    std::io::copy(&mut server, &mut client).map(drop)
}
