//! The one device, and its contexts. Each context is a client of the card's owner.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock};

use mlx4_vfio::share::SOCKET_VARIABLE;
use mlx4_vfio::{Device, OpenOptions, PortChanges};
use rustix::event::{EventfdFlags, epoll, eventfd};

use crate::abi::{self, text};
use crate::errno::{EAGAIN, EINVAL, EIO, Errno, Result, require, say};
use crate::handle::{self, Kind, Object, Tag, find};
use crate::lock::lock;

const CHANNEL_ADAPTER: c_int = 1;
const INFINIBAND: c_int = 0;

/// Its address never changes, since librdmacm compares pointers.
static DEVICE: abi::Device = abi::Device {
    ops: [0; _],
    node_type: CHANNEL_ADAPTER,
    transport_type: INFINIBAND,
    name: text("mlx4_0"),
    dev_name: text("uverbs0"),
    dev_path: text("/sys/class/infiniband_verbs/uverbs0"),
    ibdev_path: text("/sys/class/infiniband/mlx4_0"),
    private: [0; _],
};
static LIST: [Option<&abi::Device>; 2] = [Some(&DEVICE), None];

fn address_of<T>(value: &T) -> usize {
    std::ptr::from_ref(value).expose_provenance()
}

/// A descriptor for the program, readable while one of several is. The program decides whether waits on it block.
pub struct Selector(OwnedFd);

impl Selector {
    pub fn new() -> Result<Self> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    pub fn number(&self) -> c_int {
        self.0.as_raw_fd()
    }

    pub fn add(&self, descriptor: impl AsFd, name: usize) -> Result<()> {
        Ok(epoll::add(&self.0, descriptor, epoll::EventData::new_u64(name as u64), epoll::EventFlags::IN)?)
    }

    /// The owner has the descriptor too, so closing it here would not be enough.
    pub fn remove(&self, descriptor: impl AsFd) {
        let _ = epoll::delete(&self.0, descriptor);
    }

    /// The name of one that is readable. Without one it gives `EAGAIN`, or `EIO` if waiting `is_over`.
    pub fn next(&self, is_over: impl FnOnce() -> bool) -> Result<usize> {
        let mut found = [std::mem::MaybeUninit::uninit()];
        let (found, _) = epoll::wait(&self.0, &mut found, Some(&Default::default()))?;
        let name = found.first().map(|event| event.data.u64() as usize);
        name.ok_or_else(|| if is_over() { EIO } else { EAGAIN })
    }
}

#[derive(Default)]
pub struct Events {
    /// The queues that can have events, each with its number and its address. An XRC target may be open several times.
    pub subjects: BTreeSet<(Tag, u32, usize)>,
    /// Events that the program has not taken, as their types and elements.
    pub waiting: VecDeque<(u32, usize)>,
    /// As last reported.
    pub port_changes: [PortChanges; 2],
    pub has_failed: bool,
}

pub struct Context {
    pub device: Device,
    pub selector: Selector,
    /// Readable while [`Events::waiting`] has something.
    pub has_waiting: OwnedFd,
    pub events: Mutex<Events>,
}

impl Kind for Context {
    const TAG: Tag = Tag::Context;
    const OFFSET: usize = std::mem::offset_of!(abi::VerbsContext, device);
    type Public = abi::VerbsContext;
    type Hot = ();
}

/// A queue's place among those that get events.
pub struct Subject {
    context: Arc<Object<Context>>,
    key: OnceLock<(Tag, u32, usize)>,
}

impl Subject {
    pub fn new(context: &Arc<Object<Context>>) -> Self {
        Self { context: context.clone(), key: OnceLock::new() }
    }

    /// Gives the object's address.
    pub fn enlist<T: Kind>(&self, object: &Object<T>, number: u32) -> usize {
        lock(&self.context.events)
            .subjects
            .insert(*self.key.get_or_init(|| (T::TAG, number, object.address())));
        object.address()
    }

    pub fn context(&self) -> &Context {
        &self.context
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        if let Some(key @ (_, _, address)) = self.key.get() {
            let mut events = lock(&self.context.events);
            events.subjects.remove(key);
            // Another object may get the address.
            events.waiting.retain(|(_, element)| element != address);
        }
    }
}

fn attach() -> Result<Device> {
    let attached = match std::env::var_os(SOCKET_VARIABLE) {
        Some(socket) => std::env::var_os("MLX4_BLUEFLAME")
            .map_or_else(OpenOptions::new, |wish| OpenOptions::new().blueflame(wish != "0"))
            .attach(socket)
            .map_err(|error| error.to_string()),
        None => Err(format!("{SOCKET_VARIABLE} is not set; start the program with `mlx4ctl run`")),
    };
    attached.inspect_err(|error| say(error)).or(Err(Errno(libc::ENODEV)))
}

pub fn get_device_list(count: Option<&mut c_int>) -> Result<usize> {
    count.into_iter().for_each(|count| *count = 1);
    Ok(address_of(&LIST))
}

fn check_device(device: usize) -> Result<()> {
    require(device == address_of(&DEVICE), EINVAL)
}

pub fn get_device_name(device: usize) -> Result<usize> {
    check_device(device).map(|()| address_of(&DEVICE.name))
}

/// In network order.
pub fn get_device_guid(device: usize) -> Result<usize> {
    check_device(device).and_then(|()| attach()).map(|device| device.identity().node_guid.to_be() as usize)
}

/// The kernel's index, which this device has none of. librdmacm then goes by the GUID.
pub fn get_device_index(device: usize) -> Result<c_int> {
    check_device(device).map(|()| -1)
}

pub fn open_device(
    device: usize,
    ops: [usize; 32],
    extended_ops: [usize; abi::EXTENDED_OPS],
) -> Result<usize> {
    let device = check_device(device).and_then(|()| attach())?;
    let (selector, has_waiting) =
        (Selector::new()?, eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
    [device.event_descriptor(), has_waiting.as_fd()]
        .into_iter()
        .try_for_each(|descriptor| selector.add(descriptor, 0))?;
    let mut events = Events::default();
    for (changes, port) in events.port_changes.iter_mut().zip(1..=device.capabilities().ports) {
        *changes = device.port(port)?.changes()?;
    }
    let public = abi::VerbsContext {
        extended_ops,
        placeholder: 0,
        sz: size_of::<abi::VerbsContext>(),
        device: address_of(&DEVICE),
        ops,
        cmd_fd: -1,
        async_fd: selector.number(),
        num_comp_vectors: device.completion_vectors().into(),
        mutex: Default::default(),
        abi_compat: usize::MAX,
    };
    Ok(handle::publish(0, public, Context { device, selector, has_waiting, events: events.into() }).address())
}

pub fn close_device(context: usize) -> Result<()> {
    find::<Context>(context).map(|_| handle::destroy_all_of(context))?;
    handle::destroy::<Context>(context)
}
