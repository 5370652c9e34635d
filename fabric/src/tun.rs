//! The host's side of an interface: a TUN or TAP device.
#![allow(unsafe_code, reason = "no crate has the request that gives a device's namespace")]

use std::io;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};

use ipnet::IpNet;
use mlx4_vfio::Mac;
use rustix::ioctl::{Ioctl, IoctlOutput, Opcode, ioctl, opcode};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tun_rs::{DeviceBuilder, Layer, SyncDevice};

use crate::error::{Error, Result};

/// With a `mac` it carries frames, and otherwise IP packets. Gives its name too, since the kernel fills in a `%d`.
pub(crate) fn create(
    name: &str,
    mtu: u16,
    addresses: &[IpNet],
    mac: Option<Mac>,
) -> Result<(SyncDevice, String)> {
    const LONGEST_NAME: usize = 15;
    if !(1..=LONGEST_NAME).contains(&name.len()) || name.contains(['/', ':', ' ', '\t', '\n']) {
        return Err(Error::Invalid(format!(
            "{name:?} cannot name an interface: use 1 to {LONGEST_NAME} bytes, without spaces, / or :"
        )));
    }
    let create = || {
        let builder = DeviceBuilder::new().name(name).mtu(mtu);
        let device = mac
            .into_iter()
            .fold(builder, |builder, mac| builder.layer(Layer::L2).mac_addr(mac.0))
            .build_sync()?;
        device.set_nonblocking(true)?;
        for address in addresses {
            match address {
                IpNet::V4(net) => device.add_address_v4(net.addr(), net.prefix_len())?,
                IpNet::V6(net) => device.add_address_v6(net.addr(), net.prefix_len())?,
            }
        }
        device.name().map(|name| (device, name))
    };
    create().map_err(Error::io(format!(
        "creating the interface {name}, which needs CAP_NET_ADMIN and /dev/net/tun,"
    )))
}

/// `TUNGETDEVNETNS`.
struct GetNamespace;

// SAFETY: the request has no argument, and gives a new descriptor.
unsafe impl Ioctl for GetNamespace {
    type Output = OwnedFd;
    const IS_MUTATING: bool = false;

    fn opcode(&self) -> Opcode {
        opcode::none(b'T', 227)
    }

    fn as_ptr(&mut self) -> *mut std::ffi::c_void {
        std::ptr::null_mut()
    }

    unsafe fn output_from_ptr(
        descriptor: IoctlOutput,
        _: *mut std::ffi::c_void,
    ) -> rustix::io::Result<OwnedFd> {
        // SAFETY: nothing else has it.
        Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
    }
}

/// Runs `look` in the network namespace that has the device now. A process that has given up its rights looks in its own.
pub(crate) fn in_namespace_of<T: Send>(
    device: &SyncDevice,
    look: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    // SAFETY: it is a TUN device.
    let namespace = unsafe { ioctl(device, GetNamespace) };
    let own = rustix::fs::stat("/proc/thread-self/ns/net")?.st_ino;
    let Some(other) =
        namespace.ok().filter(|other| rustix::fs::fstat(other).is_ok_and(|other| other.st_ino != own))
    else {
        return look();
    };
    // A thread that stayed there would keep the namespace from being deleted.
    std::thread::scope(|scope| {
        let visit = || {
            Ok(move_into_link_name_space(other.as_fd(), Some(LinkNameSpaceType::Network))?)
                .and_then(|()| look())
        };
        std::thread::Builder::new()
            .spawn_scoped(scope, visit)?
            .join()
            .unwrap_or(Err(io::ErrorKind::Other.into()))
    })
}
