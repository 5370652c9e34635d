//! What the host's sysfs says about PCI functions. Nothing here changes anything.

use std::fmt;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::error::{Error, Result};

const MELLANOX: u16 = 0x15b3;
/// ConnectX-3, ConnectX-3 Pro, then ConnectX and ConnectX-2.
const PHYSICAL_FUNCTIONS: [u16; 15] = [
    0x1003, 0x1007, 0x6340, 0x634a, 0x6354, 0x6368, 0x6372, 0x6732, 0x673c, 0x6746, 0x6750, 0x675a, 0x6764,
    0x676e, 0x6778,
];
const VIRTUAL_FUNCTIONS: [u16; 2] = [0x1002, 0x1004];
const FLASH_RECOVERY: [u16; 3] = [0x0191, 0x01f6, 0x01f8];
const VFIO_DRIVER: &str = "vfio-pci";
/// Drivers that leave a device's DMA alone, and so may share an IOMMU group with ours.
const HARMLESS_DRIVERS: [&str; 3] = [VFIO_DRIVER, "pci-stub", "pcieport"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PciAddress {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

impl FromStr for PciAddress {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let hex = |digits: &str, max: u32| {
            let number = u32::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'));
            number.filter(|&number| number <= max).ok_or(())
        };
        let (rest, function) = text.rsplit_once('.').ok_or(())?;
        let (rest, device) = rest.rsplit_once(':').ok_or(())?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
        Ok(Self {
            domain: hex(domain, u32::MAX)?,
            bus: hex(bus, 0xff)? as u8,
            device: hex(device, 0x1f)? as u8,
            function: hex(function, 7)? as u8,
        })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{:x}", self.domain, self.bus, self.device, self.function)
    }
}

/// The directory that holds every PCI function.
#[derive(Clone, Debug)]
pub(crate) struct Sysfs(PathBuf);

impl Sysfs {
    pub(crate) fn host() -> Self {
        Self::at(Path::new("/sys"))
    }

    fn at(root: &Path) -> Self {
        Self(root.join("bus/pci/devices"))
    }

    pub(crate) fn function(&self, address: PciAddress) -> PciFunction {
        PciFunction { sysfs: self.clone(), address }
    }

    fn path(&self, address: PciAddress) -> PathBuf {
        self.0.join(address.to_string())
    }

    fn functions(&self) -> Vec<PciAddress> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut all: Vec<_> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        all.sort();
        all
    }

    fn attribute(&self, address: PciAddress, name: &str) -> Option<String> {
        const PAGE: u64 = 4096;
        let mut text = String::new();
        File::open(self.path(address).join(name)).ok()?.take(PAGE).read_to_string(&mut text).ok()?;
        Some(text.trim().into())
    }

    /// Vendor and device.
    fn id(&self, address: PciAddress) -> Option<(u16, u16)> {
        let read =
            |name| u16::from_str_radix(self.attribute(address, name)?.trim_start_matches("0x"), 16).ok();
        Some((read("vendor")?, read("device")?))
    }

    /// The last part of the path that a symbolic link holds.
    fn link(&self, address: PciAddress, name: &str) -> Option<String> {
        Some(fs::read_link(self.path(address).join(name)).ok()?.file_name()?.to_str()?.to_owned())
    }

    fn with_id(&self, is_wanted: impl Fn(&u16) -> bool) -> Vec<PciAddress> {
        let mut all = self.functions();
        all.retain(|&address| matches!(self.id(address), Some((MELLANOX, id)) if is_wanted(&id)));
        all
    }

    /// Every card of the mlx4 family, usable or not. A virtual function is none.
    pub(crate) fn cards(&self) -> Vec<PciAddress> {
        self.with_id(|id| PHYSICAL_FUNCTIONS.contains(id) || FLASH_RECOVERY.contains(id))
    }

    /// The one card on `vfio-pci`, or `None` on a host that has no ConnectX at all.
    pub(crate) fn obvious_card(&self) -> Result<Option<PciAddress>> {
        match self.cards_on_vfio()[..] {
            [only] => Ok(Some(only)),
            [] if self.cards().is_empty() && !self.has_virtual_functions() => Ok(None),
            [] => Err(Error::host("no card is bound to vfio-pci", self.choices())),
            _ => Err(Error::host("several cards are bound to vfio-pci", self.choices())),
        }
    }

    fn has_virtual_functions(&self) -> bool {
        !self.with_id(|id| VIRTUAL_FUNCTIONS.contains(id)).is_empty()
    }

    pub(crate) fn cards_on_vfio(&self) -> Vec<PciAddress> {
        let mut cards = self.cards();
        cards.retain(|&address| self.link(address, "driver").as_deref() == Some(VFIO_DRIVER));
        cards
    }

    /// What to tell someone who named no usable card.
    pub(crate) fn choices(&self) -> String {
        let cards = self.cards();
        let Some(&first) = cards.first() else {
            let but = if self.has_virtual_functions() { ", only virtual functions of one" } else { "" };
            return format!(
                "this host has no ConnectX-2 or ConnectX-3{but}; the device \"model\" runs without one"
            );
        };
        let describe =
            |&card| format!("{card} ({})", self.link(card, "driver").unwrap_or("no driver".into()));
        let list = cards.iter().map(describe).collect::<Vec<_>>().join(", ");
        format!("name one of {list}. If it is not on vfio-pci, {}", how_to_bind(first))
    }
}

/// One PCI function, as sysfs shows it. Its checks are those that opening a card makes, and each error has the fix.
#[derive(Clone, Debug)]
pub struct PciFunction {
    sysfs: Sysfs,
    address: PciAddress,
}

impl PciFunction {
    /// Every card of the mlx4 family, usable or not, in address order. A virtual function is none. `sysfs` is
    /// usually `/sys`.
    pub fn cards(sysfs: &Path) -> Vec<Self> {
        let sysfs = Sysfs::at(sysfs);
        sysfs.cards().into_iter().map(|address| sysfs.function(address)).collect()
    }

    /// The function with this PCI address, whether or not it exists.
    ///
    /// # Errors
    /// [`Error::BadLocator`] if the text is no PCI address.
    pub fn at(sysfs: &Path, address: &str) -> Result<Self> {
        let reason = "expected a PCI address such as 0000:03:00.0".into();
        let address =
            address.trim().parse().map_err(|()| Error::BadLocator { text: address.into(), reason })?;
        Ok(Sysfs::at(sysfs).function(address))
    }

    /// Its directory.
    pub fn path(&self) -> PathBuf {
        self.sysfs.path(self.address)
    }

    /// Its vendor id and device id, if it exists.
    pub fn id(&self) -> Option<(u16, u16)> {
        self.sysfs.id(self.address)
    }

    /// The kernel driver that has it.
    pub fn driver(&self) -> Option<String> {
        self.sysfs.link(self.address, "driver")
    }

    /// The virtual functions that SR-IOV has made of it, in address order.
    pub fn virtual_functions(&self) -> Vec<Self> {
        let (Self { sysfs, .. }, name) = (self, Some(self.to_string()));
        let ours = sysfs.functions().into_iter().filter(|&other| sysfs.link(other, "physfn") == name);
        ours.map(|address| sysfs.function(address)).collect()
    }

    /// Checks that it is a card that can be booted.
    ///
    /// # Errors
    /// [`Error::Host`] for a virtual function, a card in flash recovery, any other device, or none.
    pub fn check_identity(&self) -> Result<()> {
        let Self { sysfs, address } = self;
        Err(match self.id() {
            Some((MELLANOX, id)) if PHYSICAL_FUNCTIONS.contains(&id) => return Ok(()),
            Some((MELLANOX, id)) if VIRTUAL_FUNCTIONS.contains(&id) => Error::host(
                format!("{address} is a virtual function, which takes its commands through another driver"),
                format!(
                    "use its physical function, {}",
                    sysfs.link(*address, "physfn").unwrap_or("on the host".into())
                ),
            ),
            Some((MELLANOX, id)) if FLASH_RECOVERY.contains(&id) => Error::host(
                format!("{address} is in flash recovery mode and has no firmware to run"),
                "burn its firmware with mstflint",
            ),
            Some((vendor, id)) => Error::host(
                format!("{address} is {vendor:04x}:{id:04x}, not a ConnectX-2 or ConnectX-3"),
                sysfs.choices(),
            ),
            None => Error::host(format!("there is no PCI device at {address}"), sysfs.choices()),
        })
    }

    /// The name of its IOMMU group.
    ///
    /// # Errors
    /// [`Error::Host`] if it has none, or only the stand-in of VFIO's no-IOMMU mode.
    pub fn iommu_group(&self) -> Result<String> {
        const FIX: &str =
            "enable VT-d or AMD-Vi in the machine's firmware, and on Intel boot with intel_iommu=on";
        if self.sysfs.attribute(self.address, "iommu_group/name").as_deref() == Some("vfio-noiommu") {
            let problem = format!("{self} is in VFIO's no-IOMMU mode, which cannot map memory for DMA");
            return Err(Error::host(problem, FIX));
        }
        let group = self.sysfs.link(self.address, "iommu_group");
        group.ok_or_else(|| Error::host(format!("{self} is not behind an IOMMU"), FIX))
    }

    /// Checks that `vfio-pci` has it.
    ///
    /// # Errors
    /// [`Error::Host`] if not.
    pub fn check_driver(&self) -> Result<()> {
        let problem = match self.driver() {
            Some(driver) if driver == VFIO_DRIVER => return Ok(()),
            Some(driver) => format!("{self} is bound to {driver}"),
            None => format!("{self} is not bound to vfio-pci"),
        };
        Err(Error::host(problem, how_to_bind(self.address)))
    }

    /// Checks that the card has no virtual function, and that no kernel driver has another of its functions.
    ///
    /// # Errors
    /// [`Error::Host`], which lists them.
    pub fn check_siblings(&self) -> Result<()> {
        self.check_virtual_functions()?;
        self.check_others("a function of the same card, which a reset would break", |other| {
            PciAddress { function: self.address.function, ..other } == self.address
        })
    }

    /// Checks that it has no virtual function, in use or not. They live on its driver and its firmware.
    ///
    /// # Errors
    /// [`Error::Host`], which counts them.
    pub fn check_virtual_functions(&self) -> Result<()> {
        let which = match &self.virtual_functions()[..] {
            [] => return Ok(()),
            [only] => format!("a virtual function, {only}"),
            all @ [first, .., last] => format!("{} virtual functions, {first} to {last}", all.len()),
        };
        // mlx4_core makes them as it loads, and has no sriov_configure.
        let how = match self.driver().as_deref() {
            Some(VFIO_DRIVER) => format!("run `echo 0 > /sys/bus/pci/devices/{self}/sriov_numvfs`"),
            _ => "load mlx4_core again with num_vfs=0".into(),
        };
        Err(Error::host(
            format!("{self} has {which}, which a reset or a change of driver would break"),
            format!("stop their users, and then {how} as root"),
        ))
    }

    /// Checks that no kernel driver has another device of its IOMMU group.
    ///
    /// # Errors
    /// [`Error::Host`], which lists them.
    pub fn check_group(&self) -> Result<()> {
        let group = Some(self.iommu_group()?);
        self.check_others("in the same IOMMU group", |other| self.sysfs.link(other, "iommu_group") == group)
    }

    fn check_others(&self, tie: &str, is_tied: impl Fn(PciAddress) -> bool) -> Result<()> {
        let (mut problems, mut commands) = (Vec::new(), Vec::new());
        for other in
            self.sysfs.functions().into_iter().filter(|&other| other != self.address && is_tied(other))
        {
            let driver = self.sysfs.link(other, "driver");
            if let Some(driver) = driver.filter(|driver| !HARMLESS_DRIVERS.contains(&driver.as_str())) {
                problems.push(format!("{other} is {tie}, and is bound to {driver}"));
                let control = format!("/sys/bus/pci/drivers/{driver}/unbind");
                commands.push(format!("`echo {other} > {}`", quoted(&control)));
            }
        }
        if problems.is_empty() {
            return Ok(());
        }
        Err(Error::host(
            format!("{self} cannot be taken: {}", problems.join(". ")),
            format!("if you can spare that, run {} as root", commands.join(" and ")),
        ))
    }

    /// Refuses a function that the driver must not, or cannot, take. Gives its IOMMU group.
    pub(crate) fn check(&self) -> Result<String> {
        self.check_identity()?;
        let group = self.iommu_group()?;
        self.check_driver()
            .and_then(|()| self.check_siblings())
            .and_then(|()| self.check_group())
            .map(|()| group)
    }
}

impl fmt::Display for PciFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}

/// One word of a command that an error suggests.
pub(crate) fn quoted(word: &str) -> String {
    shlex::Quoter::new().allow_nul(true).quote(word).unwrap_or_default().into_owned()
}

fn how_to_bind(address: PciAddress) -> String {
    format!("run `mlx4ctl bind {address}` as root, which gives both its ports to vfio-pci")
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// From (address, device id, driver, IOMMU group).
    fn tree(functions: &[(&str, u16, Option<&str>, Option<u32>)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (address, id, driver, group) in functions {
            let dir = root.path().join(address);
            fs::create_dir(&dir).unwrap();
            fs::write(dir.join("vendor"), "0x15b3\n").unwrap();
            fs::write(dir.join("device"), format!("{id:#06x}\n")).unwrap();
            driver.inspect(|name| symlink(format!("../drivers/{name}"), dir.join("driver")).unwrap());
            group.inspect(|number| symlink(format!("../groups/{number}"), dir.join("iommu_group")).unwrap());
        }
        root
    }

    fn check_first(functions: &[(&str, u16, Option<&str>, Option<u32>)]) -> String {
        let root = tree(functions);
        Sysfs(root.path().into())
            .function(CARD.parse().unwrap())
            .check()
            .unwrap_or_else(|error| error.to_string())
    }

    const CARD: &str = "0000:03:00.0";
    const VFIO: Option<&str> = Some("vfio-pci");

    #[test]
    fn addresses_parse_in_either_case_with_or_without_a_domain() {
        for text in ["0000:0a:1f.7", "0A:1F.7", "a:1f.7"] {
            assert_eq!(text.parse::<PciAddress>().unwrap().to_string(), "0000:0a:1f.7");
        }
        for text in ["", "03:00", "03:20.0", "03:00.8", "100:00.0", "+3:00.0", "0:0:03:00.0", "../03:00.0"] {
            assert_eq!(text.parse::<PciAddress>(), Err(()), "{text}");
        }
    }

    #[test]
    fn a_card_on_vfio_gives_its_group() {
        let bridge = ("0000:00:01.0", 0x9999, Some("pcieport"), Some(7));
        assert_eq!(check_first(&[(CARD, 0x1007, VFIO, Some(7)), bridge]), "7");
    }

    #[test]
    fn a_virtual_function_is_never_the_default() {
        let choose = |functions: &[_]| {
            let root = tree(functions);
            let card = Sysfs(root.path().into()).obvious_card();
            card.map(|card| card.map(|card| card.to_string())).map_err(|error| error.to_string())
        };
        let virtual_function = ("0000:02:00.1", 0x1004, VFIO, Some(8));
        assert_eq!(choose(&[]), Ok(None));
        assert_eq!(choose(&[(CARD, 0x1003, VFIO, Some(7)), virtual_function]), Ok(Some(CARD.into())));
        assert!(choose(&[virtual_function]).unwrap_err().contains("only virtual functions"));
        let message = choose(&[(CARD, 0x1003, Some("mlx4_core"), Some(7)), virtual_function]).unwrap_err();
        assert!(message.contains(CARD) && !message.contains("02:00.1"), "{message}");
    }

    #[test]
    fn each_obstacle_is_named() {
        let good = (CARD, 0x1003, VFIO, Some(7));
        let cases: [(&[_], &str); 8] = [
            (
                &[("0000:04:00.0", 0x1003, None, None)],
                "no PCI device at 0000:03:00.0; name one of 0000:04:00.0",
            ),
            (&[(CARD, 0x1017, VFIO, Some(7))], "15b3:1017, not a ConnectX"),
            (&[(CARD, 0x1004, VFIO, Some(7))], "virtual function"),
            (&[(CARD, 0x01f6, VFIO, Some(7))], "flash recovery"),
            (&[(CARD, 0x1003, None, None)], "intel_iommu=on"),
            (&[(CARD, 0x1003, Some("mlx4_core"), Some(7))], "bound to mlx4_core; run `mlx4ctl bind"),
            (
                &[good, ("0000:05:00.0", 0x9999, Some("nvme"), Some(7))],
                "0000:05:00.0 is in the same IOMMU group",
            ),
            (
                &[good, ("0000:03:00.1", 0x1003, Some("mlx4_core"), Some(8))],
                "0000:03:00.1 is a function of the same",
            ),
        ];
        for (functions, expected) in cases {
            let message = check_first(functions);
            assert!(message.contains(expected), "{message}");
        }
    }
}
