//! A directory to run `mlx4ctl` in, and what most tests ask of its processes.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, ChildStdout, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_mlx4ctl");

#[derive(Debug)]
pub struct Run {
    pub status: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Run {
    /// The output of a run that must have gone well, and silently.
    #[track_caller]
    pub fn output(self) -> String {
        assert_eq!((self.status, self.err.as_str()), (Some(0), ""), "{}", self.out);
        self.out
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.output()).unwrap()
    }

    #[track_caller]
    pub fn assert_fails(&self, status: i32, text: &str) {
        let is_one_error = self.err.lines().filter(|line| line.starts_with("error:")).count() == 1;
        assert!(
            self.status == Some(status) && self.err.contains(text) && is_one_error,
            "no {text:?} in {self:#?}"
        );
    }

    /// The exit status, and both outputs together.
    pub fn merged(self) -> (Option<i32>, String) {
        (self.status, self.out + &self.err)
    }
}

/// Ended when dropped, so that a failing test leaves nothing behind.
pub struct Process {
    child: Child,
    out: BufReader<ChildStdout>,
    err: BufReader<ChildStderr>,
}

#[track_caller]
fn skip_to(stream: impl BufRead, text: &str) {
    assert!(stream.lines().any(|line| line.unwrap().contains(text)), "it ended without saying {text:?}");
}

impl Process {
    #[track_caller]
    pub fn await_output(&mut self, text: &str) {
        skip_to(&mut self.out, text);
    }

    #[track_caller]
    pub fn await_log(&mut self, text: &str) {
        skip_to(&mut self.err, text);
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    /// As Ctrl-C would.
    pub fn interrupt(self) -> Run {
        self.signal(Signal::SIGINT);
        self.finish()
    }

    pub fn with_input(mut self, input: impl AsRef<[u8]>) -> Run {
        // It may refuse the input before it has read it all.
        drop(self.child.stdin.as_mut().unwrap().write_all(input.as_ref()));
        self.finish()
    }

    pub fn finish(mut self) -> Run {
        drop(self.child.stdin.take());
        let (mut out, mut err) = (String::new(), String::new());
        std::thread::scope(|scope| {
            scope.spawn(|| self.err.read_to_string(&mut err).unwrap());
            self.out.read_to_string(&mut out).unwrap();
        });
        Run { status: self.child.wait().unwrap().code(), out, err }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Lab(TempDir);

impl Lab {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// For a program or an environment of the test's own.
    pub fn spawn(&self, command: &mut Command, arguments: &str) -> Process {
        command.args(arguments.split_whitespace()).current_dir(&self.0);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (out, err) =
            (BufReader::new(child.stdout.take().unwrap()), BufReader::new(child.stderr.take().unwrap()));
        Process { child, out, err }
    }

    pub fn start(&self, arguments: &str) -> Process {
        self.spawn(Command::new(PROGRAM).env_remove("RUST_LOG"), arguments)
    }

    pub fn run(&self, arguments: &str) -> Run {
        self.start(arguments).finish()
    }

    /// Runs `work` while cards listen on `a` and `b`, and requires that it broke no rule.
    pub fn with_cards(&self, options: &str, work: impl FnOnce()) {
        let mut server = self.start(&format!("model serve --socket a --socket b {options}"));
        server.await_log("listening on b");
        work();
        let Run { status, err, .. } = server.interrupt();
        assert_eq!(status, Some(0), "{err}");
    }

    /// A server on card `a`, and its client on card `b`.
    pub fn start_both(&self, server: &str, client: &str) -> [Process; 2] {
        let port = listen().1;
        [
            self.start(&format!("{server} -d unix:a -p {port}")),
            self.start(&format!("{client} -d unix:b -p {port} 127.0.0.1")),
        ]
    }

    pub fn run_both(&self, server: &str, client: &str) -> [Run; 2] {
        let [server, client] = self.start_both(server, client);
        std::thread::scope(|scope| {
            let server = scope.spawn(|| server.finish());
            let client = client.finish();
            [server.join().unwrap(), client]
        })
    }
}

pub fn run(arguments: &str) -> Run {
    Lab::new().run(arguments)
}

#[track_caller]
pub fn json(arguments: &str) -> Value {
    run(&format!("{arguments} --json")).json()
}

/// One error, and no result.
#[track_caller]
pub fn assert_refused(arguments: &str, status: i32, text: &str) {
    let run = run(arguments);
    run.assert_fails(status, text);
    assert_eq!(run.out, "", "{arguments}");
}

/// Each of `parts` is in `text`, however its words are spaced.
#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    parts.iter().for_each(|part| assert!(words.contains(part), "no {part:?} in:\n{text}"));
}

pub fn listen() -> (TcpListener, u16) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

fn in_project(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name)
}

#[track_caller]
pub fn project_file(name: &str) -> String {
    std::fs::read_to_string(in_project(name)).unwrap()
}

/// A file as a release wrote it.
#[track_caller]
pub fn fixture(name: &str) -> String {
    project_file(&format!("tools/tests/fixtures/{name}"))
}

/// For a file that is generated. `MLX4_UPDATE_REFERENCE=1` rewrites it.
#[track_caller]
pub fn assert_is_current(name: &str, text: &str) {
    if std::env::var_os("MLX4_UPDATE_REFERENCE").is_some() {
        std::fs::write(in_project(name), text).unwrap();
    }
    let kept = project_file(name);
    let difference = kept.lines().zip(text.lines()).find(|(kept, made)| kept != made);
    assert!(kept == text, "{name} is stale, at {difference:?}; MLX4_UPDATE_REFERENCE=1 rewrites it");
}
