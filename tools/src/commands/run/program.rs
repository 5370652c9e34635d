//! Finding the command and the library, and saying when the one cannot load the other.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Error, Result, anyhow, ensure};
use elf::ElfStream;
use elf::abi::PT_INTERP;
use elf::endian::AnyEndian;

use crate::terminal::say;

const LIBRARY: &str = "libmlx4_verbs.so";

/// Beside this executable, or where `make install` puts it.
pub fn find_library() -> Result<PathBuf> {
    if let Some(named) = std::env::var_os("MLX4_VERBS_LIBRARY") {
        return std::fs::canonicalize(&named)
            .with_context(|| format!("MLX4_VERBS_LIBRARY names {}", named.display()));
    }
    let executable = std::env::current_exe().context("finding this program's own file")?;
    let places =
        [executable.with_file_name(LIBRARY), executable.with_file_name("../lib/mlx4-vfio").join(LIBRARY)];
    places.iter().find_map(|place| place.canonicalize().ok()).ok_or_else(|| {
        anyhow!(
            "{LIBRARY} is neither beside {} nor in ../lib/mlx4-vfio from there. `cargo install` gives no library: in the \
             source tree, run `cargo build --release` or `make install`",
            executable.display()
        )
    })
}

/// A failure comes with the status that a shell would give.
pub fn prepare(words: &[OsString]) -> Result<Command, (i32, Error)> {
    const CANNOT_EXECUTE: i32 = 126;
    const NOT_FOUND: i32 = 127;
    let name = Path::new(&words[0]);
    let file = which::which(name).map_err(|_| match name.components().count() > 1 && name.exists() {
        true => (CANNOT_EXECUTE, anyhow!("{} is not executable", name.display())),
        false => (NOT_FOUND, anyhow!("there is no program {}", name.display())),
    })?;
    // It still runs, since the programs that it starts may load the library.
    if let Some(obstacle) = obstacle(&file) {
        say(format_args!("mlx4ctl: {} will not see the card: {obstacle}", file.display()));
    }
    let mut command = Command::new(file);
    command.arg0(name).args(&words[1..]);
    Ok(command)
}

fn obstacle(program: &Path) -> Option<&'static str> {
    const SETUID_OR_SETGID: u32 = 0o6000;
    if program.metadata().ok()?.mode() & SETUID_OR_SETGID != 0 {
        return Some(
            "it is setuid or setgid, and the loader preloads nothing into a program that gains rights; run a copy without that bit",
        );
    }
    let elf = ElfStream::<AnyEndian, _>::open_stream(File::open(program).ok()?).ok()?;
    let has_loader = elf.segments().iter().any(|segment| segment.p_type == PT_INTERP);
    (!has_loader).then_some(
        "it is statically linked, so nothing can be preloaded into it; link it against libibverbs.so",
    )
}

/// Puts the library first, before any that the user preloads.
pub fn preload(command: &mut Command, library: &Path, directory: &Path) -> Result<()> {
    // The loader splits its list at these, and has no way to quote them.
    let fits = |path: &Path| !path.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte));
    let mut list = library.as_os_str().to_owned();
    if !fits(library) {
        let link = directory.join(LIBRARY);
        ensure!(
            fits(&link),
            "the loader cannot preload a path with a space, a colon or a dollar sign; set TMPDIR to one without"
        );
        std::os::unix::fs::symlink(library, &link)?;
        list = link.into();
    }
    if let Some(others) = std::env::var_os("LD_PRELOAD") {
        list.extend([":".as_ref(), others.as_os_str()]);
    }
    command.env("LD_PRELOAD", list);
    Ok(())
}
