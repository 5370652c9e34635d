//! `mlx4ctl share`: owning a card, so that other processes can use it together.

use std::ffi::CString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mlx4_vfio::share::Listener;
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
use nix::unistd::{Uid, User, initgroups, setgid, setuid};

use crate::card::CardArgs;
use crate::card::owner::{self, OwnerArgs};
use crate::terminal::{Usage, check_interrupt, print, say};
use crate::text::quoted;

#[derive(clap::Args)]
pub struct Args {
    /// Where clients attach [default: ADDRESS.sock in /run/mlx4-vfio, or for a user in $XDG_RUNTIME_DIR/mlx4-vfio]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Open the card as root, and then run as this user. Only that user and root can attach
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    #[command(flatten)]
    card: CardArgs,
    #[command(flatten)]
    owner: OwnerArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let user = args.user.as_deref().map(find_user).transpose()?;
    let locator = args.card.locator()?;
    owner::check(&locator)?;
    owner::raise_descriptor_limit()?;
    let listener = Listener::bind(args.socket.clone().unwrap_or_else(|| locator.default_socket()))?;
    args.card.as_owner_of(&locator).run(
        |_| args.owner.profile(),
        |device, origin| {
            let mut ports = args.owner.ports(device, origin.model, listener.path())?;
            user.iter().try_for_each(|user| become_user(user, listener.path()))?;
            let server = device.share(listener)?;
            print(format_args!(
                "{origin}\nsharing:    -d {}",
                quoted(format!("shared:{}", server.path().display()))
            ))?;
            while check_interrupt().is_ok() {
                ports.tend(&server, owner::PERIOD, say)?;
            }
            Ok(())
        },
    )
}

fn find_user(name: &str) -> Result<User> {
    let by_number = || User::from_uid(Uid::from_raw(name.parse().ok()?)).ok()?;
    let user = User::from_name(name).ok().flatten().or_else(by_number);
    let user = user.ok_or_else(|| Usage(format!("there is no user {name:?}")))?;
    ensure!(Uid::effective().is_root() || Uid::effective() == user.uid, "--user needs root");
    Ok(user)
}

fn become_user(user: &User, socket: &Path) -> Result<()> {
    if Uid::effective() == user.uid {
        return Ok(());
    }
    // Context memory grows as clients make objects, and only root may pin beyond this limit.
    if let Err(error) = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY) {
        log::warn!(
            "the locked-memory limit cannot be lifted ({error}), so it bounds the card's context memory"
        );
    }
    let change = || -> Result<()> {
        for socket in owner::sockets_beside(socket).into_iter().chain([socket.into()]) {
            std::os::unix::fs::lchown(socket, Some(user.uid.as_raw()), Some(user.gid.as_raw()))?;
        }
        initgroups(&CString::new(user.name.as_str())?, user.gid)?;
        Ok(setgid(user.gid).and_then(|()| setuid(user.uid))?)
    };
    change().with_context(|| format!("cannot become user {}", user.name))
}
