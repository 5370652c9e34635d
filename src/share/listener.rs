//! The owner's socket in the file system.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::net::{SocketAddrUnix, SocketFlags, accept_with, bind, listen};

use super::socket::{Socket, new_descriptor};
use crate::error::{Error, Result};

/// Where clients look for the owner of the card called `name`. The first is where this user's owner listens.
pub(crate) fn default_sockets(name: &str) -> Vec<PathBuf> {
    let user = rustix::process::geteuid();
    let own = match std::env::var_os("XDG_RUNTIME_DIR") {
        Some(directory) => Path::new(&directory).join("mlx4-vfio"),
        None => std::env::temp_dir().join(format!("mlx4-vfio-{}", user.as_raw())),
    };
    let mut directories = [own, "/run/mlx4-vfio".into()];
    directories.rotate_left(user.is_root().into());
    directories.iter().map(|directory| directory.join(format!("{name}.sock"))).collect()
}

/// An owner that this user may not connect to counts too, so that the error names the cause.
pub(crate) fn is_listening(socket: &Path) -> bool {
    let error = Socket::connect(socket, Duration::from_secs(1)).err().map(|error| error.kind());
    socket.exists() && error != Some(ErrorKind::ConnectionRefused)
}

/// A socket on which a card can be [shared](crate::Device::share). Bind it before opening the card: a second owner is
/// then refused before it has done anything, and an early client waits. Dropping it removes the socket.
pub struct Listener {
    pub(super) socket: Socket,
    path: PathBuf,
    /// So that a successor's socket is never removed.
    inode: u64,
}

impl Listener {
    /// Listens at `path`, which only this user and root can connect to. It creates the directory if that is missing,
    /// and replaces a socket that a dead owner has left.
    ///
    /// # Errors
    /// [`Error::Host`] if an owner is listening there, or if something else has that name, and [`Error::Io`].
    pub fn bind(path: impl AsRef<Path>) -> Result<Self> {
        const BACKLOG: i32 = 1024;
        let failed = || Error::io::<io::Error>(format!("listening at {}", path.as_ref().display()));
        let path = path.as_ref();
        let _turn = take_turn(path).map_err(failed())?;
        if let Ok(found) = fs::symlink_metadata(path) {
            let taken = |what| Error::host(format!("{} {what}", path.display()), "choose another socket");
            match Socket::connect(path, Duration::from_secs(1)).and_then(|owner| owner.peer()) {
                _ if !found.file_type().is_socket() => return Err(taken("exists, and is not a socket")),
                Ok((pid, _)) => {
                    let problem = format!("process {pid} already shares a card at {}", path.display());
                    return Err(Error::host(problem, "attach to it, end it, or choose another socket"));
                }
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    fs::remove_file(path).map_err(failed())?
                }
                Err(_) => return Err(taken("is the socket of another program or user")),
            }
        }
        let create = || {
            let socket = Socket::new(new_descriptor()?)?;
            bind(&socket, &SocketAddrUnix::new(path)?)?;
            let listener =
                Self { socket, path: std::path::absolute(path)?, inode: fs::metadata(path)?.ino() };
            fs::set_permissions(path, Permissions::from_mode(0o600))?;
            Ok(listen(&listener.socket, BACKLOG).map(|()| listener)?)
        };
        create().map_err(failed())
    }

    /// Its socket.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Takes a connection, for a service that has a socket beside the owner's. It waits unless the listener is readable.
    ///
    /// # Errors
    /// [`Error::Io`].
    pub fn accept(&self) -> Result<OwnedFd> {
        accept_with(&self.socket, SocketFlags::CLOEXEC).map_err(Error::io("taking a connection"))
    }
}

/// Locks the socket's directory, so that of two owners that find a stale socket, one does not remove the other's new one.
fn take_turn(socket: &Path) -> io::Result<File> {
    let directory = socket.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
    let (directory, deadline) = (File::open(directory)?, Instant::now() + Duration::from_secs(5));
    // Another program may keep such a lock for good, and the race is rare, so in the end this goes on without.
    while directory.try_lock().is_err() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(directory)
}

impl Drop for Listener {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|found| found.ino() == self.inode) {
            // An owner that has given up root may not. The next one replaces it.
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

debug_by!(Listener: path);
