//! The choices that are made when a device is opened.

use std::collections::BTreeMap;

use super::{Console, Device, Locator, Reset, bring_up};
use crate::error::Result;
use crate::icm::Profile;
use crate::link::LinkLayer;
use crate::platform::Platform;
use crate::snapshot::Inspector;
use crate::stage::Stage;
use crate::trace::{Event, Tracer};

/// The size of every CQ entry of a device. Both sizes hold the same 32 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CqeSize {
    /// Two entries share a cache line.
    Bytes32 = 32,
    /// The card writes whole cache lines, which is faster for it. A ConnectX-2 cannot.
    Bytes64 = 64,
}

/// How to open a device. For a [shared](crate::share) card its owner has chosen, and only `blueflame` counts.
#[derive(Clone, Debug)]
pub struct OpenOptions {
    pub(super) profile: Profile,
    pub(super) reset: Reset,
    pub(super) cqe_size: Option<CqeSize>,
    pub(super) interrupts: bool,
    pub(super) completion_vectors: u8,
    pub(super) blueflame: Option<bool>,
    pub(super) management: bool,
    pub(super) link_layers: BTreeMap<u8, LinkLayer>,
    pub(super) ethernet_mtu: u16,
    pub(super) tracer: Tracer,
    pub(super) inspector: Option<Inspector>,
}

impl Default for OpenOptions {
    fn default() -> Self {
        Self {
            profile: Profile::default(),
            reset: Reset::default(),
            cqe_size: None,
            interrupts: true,
            completion_vectors: 3,
            blueflame: None,
            management: false,
            link_layers: BTreeMap::new(),
            ethernet_mtu: 1500,
            tracer: Tracer::default(),
            inspector: None,
        }
    }
}

impl OpenOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Sets how many objects can exist at once.
        profile: Profile,
        /// Sets how the card is reset.
        reset: Reset,
        /// Sets the size of CQ entries. The default is the largest that the card has.
        cqe_size: CqeSize,
        /// Sets whether the card interrupts, by MSI-X. The default is yes; otherwise events are looked for
        /// ten times a second.
        interrupts: bool,
        /// Sets how many MSI-X vectors CQs are spread over, if the card has that many EQs. The default is 3.
        completion_vectors: u8,
        /// Sets whether to use BlueFlame, which writes a request into the card and so spares it a read from host
        /// memory. It serves inline requests and reads of up to 256 bytes that are posted outside a batch, on
        /// as many QPs as the card has registers (7168). It needs an owner that starts as root, and a kernel that
        /// lets sysfs map a BAR of a function on vfio-pci. By default it is used where the host allows, and otherwise
        /// a warning is logged. `true` makes that an error.
        blueflame: bool,
        /// Sets whether to take QP0 and QP1 from the firmware, which [`Device::management_class`] needs. The driver
        /// then answers subnet managers and performance queries. The default is no.
        management: bool,
        /// Sets the MTU of Ethernet ports, as `ip link` counts it. The default is 1500, which carries RoCE
        /// packets of 1024 bytes; those of 4096 need 4200.
        ethernet_mtu: u16,
        /// Lets `inspector` take snapshots of the card.
        inspector: Inspector,
    }

    /// Sets what a port speaks. One that could do either otherwise goes by its cable, or by the firmware's
    /// preference if 3 s of sensing find none. It has no effect on a port that the card lacks.
    #[must_use]
    pub fn link_layer(mut self, port: u8, layer: LinkLayer) -> Self {
        self.link_layers.insert(port, layer);
        self
    }

    /// Boots the card as Linux would, for one that does not run otherwise: with [`Profile::linux`], and
    /// with [`management`](OpenOptions::management).
    #[must_use]
    pub fn like_linux(self) -> Self {
        self.management(true).profile(Profile::linux())
    }

    /// Has `observer` told of every reset, configuration access and firmware command. It runs while the
    /// command register is held, so it must not use the device.
    #[must_use]
    pub fn trace(self, observer: impl Fn(&Event<'_>) + Send + Sync + 'static) -> Self {
        Self { tracer: Tracer::new(observer), ..self }
    }

    /// Takes the card, resets it and boots it. Its ports have no link yet: see [`Port`](crate::Port). For a
    /// shared card, it attaches to the owner.
    ///
    /// # Errors
    /// [`Host`](crate::Error::Host) if the card cannot be taken, and [`BringUp`](crate::Error::BringUp) if a
    /// stage fails. Either way the card is left stopped, and no memory stays pinned.
    pub fn open(&self, locator: &Locator) -> Result<Device> {
        match locator.shared_socket() {
            Some(socket) => self.attach(socket),
            None => {
                bring_up::run(locator.open()?, self, None, Some(locator)).map_err(bring_up::Halt::into_error)
            }
        }
    }

    /// Like [`OpenOptions::open`] for `shared:PATH`. A program that calls only this carries no code for booting a card.
    ///
    /// # Errors
    /// [`Host`](crate::Error::Host) if no owner is there, or if it refuses.
    pub fn attach(&self, socket: impl AsRef<std::path::Path>) -> Result<Device> {
        Device::attach(socket.as_ref(), self.blueflame)
    }

    /// Like [`OpenOptions::open`], for a card that the caller's own [`Platform`] reaches.
    ///
    /// # Errors
    /// As there.
    pub fn open_on(&self, platform: Box<dyn Platform>) -> Result<Device> {
        bring_up::run(platform, self, None, None).map_err(bring_up::Halt::into_error)
    }

    /// Like [`OpenOptions::open`], but stops after the stage `last`, and gives the card for commands by hand.
    ///
    /// # Errors
    /// As there.
    pub fn boot(&self, locator: &Locator, last: Stage) -> Result<Console> {
        Console::new(bring_up::run(locator.open()?, self, Some(last), Some(locator)))
    }
}
