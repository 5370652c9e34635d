//! `mlx4ctl model`: modelled cards over vfio-user, and faults for them while they run.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::{Context, Result, bail, ensure};
use mlx4_model::serve::Server;
use mlx4_model::{Card, Event, Fault, Options};

use crate::files::trace::{self, Writer};
use crate::terminal::{catch_interrupts, check_interrupt, print, say};

/// How long either end of a control connection waits for the other.
const PATIENCE: Duration = Duration::from_secs(5);
const MAX_REQUEST: u64 = 256;
/// A driver that is wrong in a loop would otherwise flood the terminal.
const MAX_PRINTED: u64 = 1000;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Offer one card, or two cabled ones, over vfio-user until SIGINT or SIGTERM
    #[command(after_help = "Each broken rule or warning is printed, and makes the exit status 1.\n\n\
                            Example: mlx4ctl model serve --socket a.sock --socket b.sock")]
    Serve(Args),
    /// Make something go wrong with a card that is being served
    #[command(after_help = "Example: mlx4ctl model inject --socket a.sock flap=1")]
    Inject {
        /// The card's socket
        #[arg(long, value_name = "PATH")]
        socket: PathBuf,
        #[arg(help = "fail=COMMAND[@NTH][:STATUS], hang=COMMAND[@NTH], loss=PERCENT, flap=PORT, ...")]
        #[arg(value_parser = |text: &str| text.parse::<Fault>().map(|_| text.to_owned()))]
        fault: String,
    },
    /// Print, as JSON, what a card that is being served holds and has done
    #[command(after_help = "Example: mlx4ctl model census --socket a.sock")]
    Census {
        /// The card's socket
        #[arg(long, value_name = "PATH")]
        socket: PathBuf,
    },
}

impl Command {
    pub fn run(&self) -> Result<()> {
        match self {
            Command::Serve(args) => run(args),
            Command::Inject { socket, fault } => ask(socket, fault).map(drop),
            Command::Census { socket } => print(ask(socket, "census")?),
        }
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// Where a card listens; give two for a cabled pair. PATH.control takes its faults
    #[arg(long, value_name = "PATH", required = true)]
    socket: Vec<PathBuf>,
    /// Which card to model
    #[arg(long, value_parser = ["cx2", "cx3", "cx3pro"], default_value = "cx3pro")]
    card: String,
    /// What the cables speak
    #[arg(long, value_parser = ["ib", "eth"], default_value = "ib")]
    link: String,
    /// The model's other options and faults, as after `-d model:`
    #[arg(short, long, value_name = "KEY=VALUE,...", default_value = "", hide_default_value = true)]
    #[arg(value_parser = |text: &str| text.parse::<Options>().map(|_| text.to_owned()))]
    options: String,
    /// Record a card's commands, WQEs and CQEs; the second one given is the second card's
    #[arg(long, value_name = "FILE")]
    trace: Vec<PathBuf>,
    /// Capture the packets of all cards, for Wireshark
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Print warnings, but do not fail for them. They are of rules that no source shows firmware enforcing
    #[arg(long)]
    allow_warnings: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let options: Options = format!("card={},link={},{}", args.card, args.link, args.options).parse()?;
    ensure!(!options.has_virtual_clock(), "a served card follows real time; leave out `clock=virtual`");
    options.check_served(None)?;
    ensure!(args.trace.len() <= args.socket.len(), "each --trace needs a --socket");
    let cards = match args.socket.len() {
        1 => vec![Card::new(&options)],
        2 => <[Card; 2]>::from(Card::pair(&options)).to_vec(),
        _ => bail!("the model has one card or two; give --socket at most twice"),
    };
    catch_interrupts()?;
    args.pcap.iter().try_for_each(|path| crate::files::capture::start(path, &cards))?;

    // Broken rules, and warnings.
    let counts = Arc::new([0, 0].map(AtomicU64::new));
    let mut sockets = Sockets(Vec::new());
    for (index, (card, path)) in cards.into_iter().zip(&args.socket).enumerate() {
        let trace = args.trace.get(index).map(|path| Writer::create(path, "model", false)).transpose()?;
        let counts = Arc::clone(&counts);
        card.observe(Some(Box::new(move |event| {
            if let Some((trace, event)) =
                trace.as_ref().and_then(|trace| Some((trace, trace::Event::from_model(event)?)))
            {
                trace.write(event);
            }
            if let Event::Violation(violation) = event
                && counts[usize::from(violation.is_warning)].fetch_add(1, Ordering::Relaxed) < MAX_PRINTED
            {
                say(format_args!("card {index}: {}", trace::Event::from(*violation).describe_violation()));
            }
        })));
        let control = sockets.listen(&control_path(path))?;
        let server = Server::new(card.clone(), sockets.listen(path)?);
        let options = options.clone();
        thread::spawn(move || {
            control.incoming().flatten().for_each(|stream| _ = answer(&card, &options, &stream))
        });
        thread::spawn(move || {
            loop {
                if let Err(error) = server.serve_client() {
                    say(format_args!("card {index}: lost its client: {error}"));
                    thread::sleep(Duration::from_millis(10));
                }
            }
        });
        say(format_args!("card {index}: a model, listening on {}", path.display()));
    }

    while check_interrupt().is_ok() {
        thread::sleep(Duration::from_millis(50));
    }
    let [broken, warnings] = counts.each_ref().map(|count| count.load(Ordering::Relaxed));
    ensure!(broken == 0, "rules of the model were broken {broken} times");
    ensure!(
        warnings == 0 || args.allow_warnings,
        "the model gave {warnings} warnings; --allow-warnings accepts them"
    );
    say(format_args!("no rule of the model was broken"));
    Ok(())
}

/// The sockets that this process made, which it removes as it ends.
struct Sockets(Vec<PathBuf>);

impl Sockets {
    fn listen(&mut self, path: &Path) -> Result<UnixListener> {
        // A server that was killed leaves a socket that refuses connections.
        if fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket())
            && UnixStream::connect(path).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            fs::remove_file(path)
                .with_context(|| format!("cannot remove the old socket {}", path.display()))?;
        }
        let listener =
            UnixListener::bind(path).with_context(|| format!("cannot listen on {}", path.display()))?;
        self.0.push(path.to_owned());
        Ok(listener)
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        self.0.iter().for_each(|path| _ = fs::remove_file(path));
    }
}

fn control_path(socket: &Path) -> PathBuf {
    socket.with_added_extension("control")
}

/// Reads one line of a control connection.
fn read_line(stream: &UnixStream, limit: u64) -> io::Result<String> {
    stream.set_read_timeout(Some(PATIENCE))?;
    let mut line = String::new();
    BufReader::new(stream.take(limit)).read_line(&mut line)?;
    Ok(line.trim().to_owned())
}

/// Serves one request: `census`, or a fault.
fn answer(card: &Card, options: &Options, mut stream: &UnixStream) -> io::Result<()> {
    let request = read_line(stream, MAX_REQUEST)?;
    if request == "census" {
        let census = card.census();
        let counts = serde_json::json!({
            "commands": census.commands, "packets": census.packets, "link_bytes": census.link_bytes,
            "qps": census.qps, "srqs": census.srqs, "cqs": census.cqs, "eqs": census.eqs, "mpts": census.mpts,
            "dma_bytes": census.dma_bytes, "dma_mappings": census.dma_mappings,
            "lent_bytes": census.lent_bytes, "legacy_interrupts": census.legacy_interrupts,
            "requests_waiting": census.requests_waiting, "requests_done": census.requests_done,
            "requests_refused": census.requests_refused,
        });
        return writeln!(stream, "ok {counts}");
    }
    match request.parse().and_then(|fault| options.check_served(Some(fault)).map(|()| card.inject(fault))) {
        Ok(()) => writeln!(stream, "ok"),
        Err(error) => writeln!(stream, "{error}"),
    }
}

fn ask(socket: &Path, request: &str) -> Result<String> {
    let exchange = || {
        let mut stream = UnixStream::connect(control_path(socket))?;
        writeln!(stream, "{request}")?;
        read_line(&stream, 1 << 16)
    };
    let reply =
        exchange().with_context(|| format!("no `mlx4ctl model serve` answers for {}", socket.display()))?;
    Ok(reply.strip_prefix("ok").with_context(|| format!("the server refused: {reply}"))?.trim().to_owned())
}
