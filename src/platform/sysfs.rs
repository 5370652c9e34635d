//! What the host's sysfs says about PCI functions. Nothing here changes anything.

use std::fmt;
use std::fs;
use std::path::PathBuf;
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
pub(super) struct PciAddress {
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
pub(super) struct Sysfs(PathBuf);

impl Sysfs {
    pub(super) fn host() -> Self {
        Self("/sys/bus/pci/devices".into())
    }

    pub(super) fn path(&self, address: PciAddress) -> PathBuf {
        self.0.join(address.to_string())
    }

    fn functions(&self) -> Vec<PciAddress> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut all: Vec<_> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        all.sort();
        all
    }

    /// Vendor and device.
    fn id(&self, address: PciAddress) -> Option<(u16, u16)> {
        let read = |name| {
            let text = fs::read_to_string(self.path(address).join(name)).ok()?;
            u16::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok()
        };
        Some((read("vendor")?, read("device")?))
    }

    /// The last part of the path that a symbolic link holds.
    fn link(&self, address: PciAddress, name: &str) -> Option<String> {
        Some(fs::read_link(self.path(address).join(name)).ok()?.file_name()?.to_str()?.to_owned())
    }

    /// Every function of the mlx4 family, usable or not.
    pub(super) fn cards(&self) -> Vec<PciAddress> {
        let known =
            |id| PHYSICAL_FUNCTIONS.iter().chain(&VIRTUAL_FUNCTIONS).chain(&FLASH_RECOVERY).any(|&k| k == id);
        let mut all = self.functions();
        all.retain(|&address| matches!(self.id(address), Some((MELLANOX, device)) if known(device)));
        all
    }

    pub(super) fn cards_on_vfio(&self) -> Vec<PciAddress> {
        let mut cards = self.cards();
        cards.retain(|&address| self.link(address, "driver").as_deref() == Some(VFIO_DRIVER));
        cards
    }

    /// What to tell someone who named no usable card.
    pub(super) fn choices(&self) -> String {
        let cards = self.cards();
        let Some(&first) = cards.first() else {
            return "this host has no ConnectX-2 or ConnectX-3; the device \"model\" runs without one".into();
        };
        let describe =
            |&card| format!("{card} ({})", self.link(card, "driver").unwrap_or("no driver".into()));
        let list = cards.iter().map(describe).collect::<Vec<_>>().join(", ");
        format!("name one of {list}. If it is not on vfio-pci, {}", how_to_bind(first))
    }

    /// Refuses a function that the driver must not, or cannot, take. Gives its IOMMU group.
    pub(super) fn check(&self, address: PciAddress) -> Result<String> {
        self.check_identity(address)?;
        let group = self.link(address, "iommu_group").ok_or_else(|| {
            Error::host(
                format!("{address} is not behind an IOMMU"),
                "enable VT-d or AMD-Vi in the machine's firmware, and on Intel boot with intel_iommu=on",
            )
        })?;
        match self.link(address, "driver") {
            Some(driver) if driver == VFIO_DRIVER => {}
            Some(driver) => {
                return Err(Error::host(format!("{address} is bound to {driver}"), how_to_bind(address)));
            }
            None => {
                return Err(Error::host(format!("{address} is not bound to vfio-pci"), how_to_bind(address)));
            }
        }
        for other in self.functions() {
            let Some(driver) = self.link(other, "driver").filter(|d| !HARMLESS_DRIVERS.contains(&d.as_str()))
            else {
                continue;
            };
            let same_card = PciAddress { function: address.function, ..other } == address
                || self.link(other, "physfn") == Some(address.to_string());
            let tie = match self.link(other, "iommu_group") {
                _ if same_card => "is a function of the same card, which a reset would break",
                Some(its_group) if its_group == group => "is in the same IOMMU group",
                _ => continue,
            };
            return Err(Error::host(
                format!("{address} cannot be taken: {other} {tie}, and is bound to {driver}"),
                format!(
                    "if you can spare it, run `echo {other} > /sys/bus/pci/drivers/{driver}/unbind` as root"
                ),
            ));
        }
        Ok(group)
    }

    fn check_identity(&self, address: PciAddress) -> Result<()> {
        Err(match self.id(address) {
            Some((MELLANOX, id)) if PHYSICAL_FUNCTIONS.contains(&id) => return Ok(()),
            Some((MELLANOX, id)) if VIRTUAL_FUNCTIONS.contains(&id) => Error::host(
                format!("{address} is a virtual function, which takes its commands through another driver"),
                format!(
                    "use its physical function, {}",
                    self.link(address, "physfn").unwrap_or("on the host".into())
                ),
            ),
            Some((MELLANOX, id)) if FLASH_RECOVERY.contains(&id) => Error::host(
                format!("{address} is in flash recovery mode and has no firmware to run"),
                "burn its firmware with mstflint",
            ),
            Some((vendor, id)) => Error::host(
                format!("{address} is {vendor:04x}:{id:04x}, not a ConnectX-2 or ConnectX-3"),
                self.choices(),
            ),
            None => Error::host(format!("there is no PCI device at {address}"), self.choices()),
        })
    }
}

fn how_to_bind(address: PciAddress) -> String {
    format!(
        "run `driverctl --nosave set-override {address} vfio-pci` as root, which takes both ports from the kernel"
    )
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// Builds a tree from (address, device id, driver, IOMMU group), and checks the first function.
    fn check_first(functions: &[(&str, u16, Option<&str>, Option<u32>)]) -> String {
        let root = tempfile::tempdir().unwrap();
        for (address, id, driver, group) in functions {
            let dir = root.path().join(address);
            fs::create_dir(&dir).unwrap();
            fs::write(dir.join("vendor"), "0x15b3\n").unwrap();
            fs::write(dir.join("device"), format!("{id:#06x}\n")).unwrap();
            driver.inspect(|name| symlink(format!("../drivers/{name}"), dir.join("driver")).unwrap());
            group.inspect(|number| symlink(format!("../groups/{number}"), dir.join("iommu_group")).unwrap());
        }
        Sysfs(root.path().into()).check(CARD.parse().unwrap()).unwrap_or_else(|error| error.to_string())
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
            (&[(CARD, 0x1003, Some("mlx4_core"), Some(7))], "bound to mlx4_core; run `driverctl"),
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
