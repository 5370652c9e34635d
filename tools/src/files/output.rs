//! The files that commands write. An earlier file stays as it is until there is something to put in its place.
//! Then it is replaced if the user named it, and otherwise moves aside under a numbered name.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use crate::terminal::progress;

/// A file that is written whole, once or many times.
pub struct Output {
    path: PathBuf,
    is_named: bool,
    is_written: AtomicBool,
}

impl Output {
    /// The file that the user has `named`, or else `default`. Fails now if it could not be written later.
    pub fn new(named: Option<&Path>, default: impl AsRef<Path>) -> Result<Self> {
        let path = named.unwrap_or(default.as_ref()).to_owned();
        let output = Self { path, is_named: named.is_some(), is_written: false.into() };
        output.explain(match fs::metadata(&output.path) {
            Ok(file) if file.is_dir() => Err(ErrorKind::IsADirectory.into()),
            // Opening a pipe would wait for its reader.
            Ok(file) if !file.is_file() => Ok(()),
            Ok(_) if output.is_named => File::options().write(true).open(&output.path).map(drop),
            _ => draft_beside(&output.path).map(drop),
        })?;
        Ok(output)
    }

    /// Moves an earlier run's file aside, where this run has nothing to put in its place.
    pub fn retire(path: &Path) -> Result<()> {
        let outcome = if path.is_file() { move_aside(path) } else { Ok(()) };
        outcome.with_context(|| format!("cannot move {} aside", path.display()))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether it is a pipe, a terminal or the like, where one version would follow another.
    pub fn is_stream(&self) -> bool {
        self.path.exists() && !self.path.is_file()
    }

    /// Whether a file of an earlier run is still there.
    pub fn has_earlier(&self) -> bool {
        !self.is_written.load(Relaxed) && self.path.is_file()
    }

    /// A crash or a full disk leaves the last version whole.
    pub fn write(&self, contents: impl AsRef<[u8]>) -> Result<()> {
        self.explain(self.replace(contents.as_ref()))?;
        self.is_written.store(true, Relaxed);
        Ok(())
    }

    fn replace(&self, contents: &[u8]) -> io::Result<()> {
        let moves_aside = !self.is_named && self.has_earlier();
        let place = match fs::canonicalize(&self.path) {
            _ if moves_aside => self.path.clone(),
            Ok(place) if place.is_file() => place,
            _ if fs::symlink_metadata(&self.path).is_err() => self.path.clone(),
            // A stream, or a link to a file that is yet to be made.
            _ => return fs::write(&self.path, contents),
        };
        let mut draft = match draft_beside(&place) {
            // The file may be ours though its directory is not.
            Err(error) if error.kind() == ErrorKind::PermissionDenied && !moves_aside => {
                return fs::write(&place, contents);
            }
            draft => draft?,
        };
        draft.write_all(contents)?;
        draft.as_file().sync_all()?;
        if moves_aside {
            move_aside(&place)?;
        } else if let Ok(earlier) = fs::metadata(&place) {
            draft.as_file().set_permissions(earlier.permissions())?;
        }
        draft.persist(&place)?;
        // So that the name outlasts a host that hangs. Not every file system can.
        let _ = File::open(directory_of(&place)).and_then(|directory| directory.sync_all());
        Ok(())
    }

    fn explain(&self, outcome: io::Result<()>) -> Result<()> {
        outcome.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn draft_beside(path: &Path) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".mlx4-").permissions(Permissions::from_mode(0o666));
    // Its errors name the draft, which would only puzzle.
    builder.tempfile_in(directory_of(path)).map_err(|error| error.kind().into())
}

/// `NAME.EXT` becomes `NAME.N.EXT`, with the first `N` that is free.
fn move_aside(path: &Path) -> io::Result<()> {
    let extension = path.extension().unwrap_or_default().display();
    let mut number = 1_u64;
    loop {
        let aside = path.with_extension(format!("{number}.{extension}"));
        // This claims the name, against another run in the same directory.
        match File::create_new(&aside) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            claim => {
                claim.and_then(|_| fs::rename(path, &aside))?;
                progress(format_args!("the earlier {} is now {}", path.display(), aside.display()));
                return Ok(());
            }
        }
    }
}

/// A file of the user's naming that grows by records, each of which reaches the kernel as it is written.
pub struct Journal {
    file: File,
    /// The header, for as long as the file has what an earlier run left.
    waiting: Option<Vec<u8>>,
}

impl Journal {
    pub fn open(path: &Path, header: Vec<u8>) -> io::Result<Self> {
        let mut file = File::options().write(true).create(true).truncate(false).open(path)?;
        let has_earlier = file.metadata().map(|file| file.is_file() && file.len() > 0)?;
        if !has_earlier {
            file.write_all(&header)?;
        }
        Ok(Self { file, waiting: has_earlier.then_some(header) })
    }

    pub fn append(&mut self, record: &[u8]) -> io::Result<()> {
        if let Some(header) = self.waiting.take() {
            self.file.set_len(0)?;
            self.file.write_all(&header)?;
        }
        self.file.write_all(record)
    }

    /// Waits until the records are on the disk. A pipe or a terminal cannot do that, and need not.
    pub fn sync(&self) {
        let _ = self.file.sync_data();
    }
}
