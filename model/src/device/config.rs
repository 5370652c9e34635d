//! PCI config space, laid out as on real cards. Unlike the card's own structures it is little-endian.

use crate::figures::{BAR0_SIZE, BAR2_SIZE, Identity, register};

const SIZE: usize = 4096;
const VENDOR: u32 = 0x15b3;

const COMMAND: usize = 0x04;
const MEMORY_SPACE: u8 = 1 << 1;
const BUS_MASTER: u8 = 1 << 2;
/// The byte of the command register that has Interrupt Disable.
const COMMAND_HIGH: usize = COMMAND + 1;
const INTERRUPT_DISABLE: u8 = 1 << 2;
const STATUS: usize = 0x06;
const INTERRUPT_STATUS: u8 = 1 << 3;

// The capabilities, in the order of their chain.
const POWER: usize = 0x40;
const VPD: usize = 0x48;
const MSIX: usize = 0x9c;
const EXPRESS: usize = 0x60;
const ARI: usize = 0x100;
const SERIAL_NUMBER: usize = 0x148;
const ERRORS: usize = 0x154;

const POWER_STATE: usize = POWER + 4;
const NO_SOFT_RESET: u8 = 1 << 3;
/// The byte of Device Control whose top bit starts a function-level reset.
const START_FLR: usize = EXPRESS + 9;
/// The byte of Message Control whose top bit enables MSI-X.
const MSIX_ENABLE: usize = MSIX + 3;
/// The byte of the VPD address whose top bit tells that a read is done.
const VPD_FLAG: usize = VPD + 3;

pub(crate) struct Config {
    bytes: Vec<u8>,
    at_power_on: Vec<u8>,
    writable: Vec<u8>,
    vpd: Vec<u8>,
    flr: bool,
}

impl Config {
    pub fn new(identity: &Identity, flr: bool, serial: u64) -> Config {
        let pick = |third, second| if identity.third_generation { third } else { second };
        let chain = |id: u32, next: usize| id | (next as u32) << 8;
        let extended = |id: u32, next: usize| id | 1 << 16 | (next as u32) << 20;
        // Offset, value at power-on, and the bits that software can change.
        let dwords = [
            (0x00, u32::from(identity.device_id) << 16 | VENDOR, 0),
            (COMMAND, 0x0010_0000, 0x0546),
            (0x08, identity.class << 8 | u32::from(identity.revision), 0),
            (0x0c, 0, 0xff),
            // Two 64-bit BARs, the second prefetchable.
            (0x10, 0x4, !(BAR0_SIZE as u32 - 1)),
            (0x14, 0, !0),
            (0x18, 0xc, !(BAR2_SIZE as u32 - 1)),
            (0x1c, 0, !0),
            (0x2c, u32::from(identity.subsystem) << 16 | VENDOR, 0),
            (0x34, POWER as u32, 0),
            (0x3c, 0x0100, 0xff),
            (POWER, 3 << 16 | chain(0x01, VPD), 0),
            (POWER_STATE, pick(NO_SOFT_RESET.into(), 0), 0x3),
            (VPD, chain(0x03, MSIX), 0xffff_0000),
            // An address and data window into the chip, which drivers must leave alone.
            (0x58, register::HARDWARE_ID as u32, 0),
            (0x5c, identity.hardware_id, 0),
            (MSIX, u32::from(identity.vectors - 1) << 16 | chain(0x11, EXPRESS), 0xc000_0000),
            (MSIX + 4, register::MSIX_TABLE, 0),
            (MSIX + 8, register::MSIX_PENDING, 0),
            (EXPRESS, 2 << 16 | chain(0x10, 0), 0),
            (EXPRESS + 0x04, pick(0x01d0_8e02, 0x8e01) | u32::from(flr) << 28, 0),
            (EXPRESS + 0x08, 0x2000, 0x7fff),
            // Eight lanes at 8 or 5 GT/s.
            (EXPRESS + 0x0c, pick(0x0843_f483, 0x0803_f482), 0),
            (EXPRESS + 0x10, pick(0x1083_0000, 0x1082_0000), 0xcb),
            (EXPRESS + 0x24, 0x1f, 0),
            (EXPRESS + 0x28, 0, 0x1f),
            (EXPRESS + 0x2c, pick(0xe, 0), 0),
            (EXPRESS + 0x30, pick(3, 2), 0xffff),
            (ARI, extended(0x0e, SERIAL_NUMBER), 0),
            (SERIAL_NUMBER, extended(0x03, ERRORS), 0),
            (SERIAL_NUMBER + 4, serial as u32, 0),
            (SERIAL_NUMBER + 8, (serial >> 32) as u32, 0),
            (ERRORS, extended(0x01, 0), 0),
            (ERRORS + 0x08, 0, 0x003f_f030),
            (ERRORS + 0x0c, 0x0006_2010, 0x003f_f030),
            (ERRORS + 0x14, 0x2000, 0x31c1),
        ];
        let (mut bytes, mut writable) = (vec![0; SIZE], vec![0; SIZE]);
        for (offset, value, mask) in dwords {
            bytes[offset..][..4].copy_from_slice(&u32::to_le_bytes(value));
            writable[offset..][..4].copy_from_slice(&u32::to_le_bytes(mask));
        }
        Config { at_power_on: bytes.clone(), bytes, writable, vpd: vital_product_data(identity), flr }
    }

    pub fn reset(&mut self) {
        self.bytes.copy_from_slice(&self.at_power_on);
    }

    pub fn decodes_memory(&self) -> bool {
        self.bytes[COMMAND] & MEMORY_SPACE != 0
    }

    pub fn is_bus_master(&self) -> bool {
        self.bytes[COMMAND] & BUS_MASTER != 0
    }

    pub fn enables_msix(&self) -> bool {
        self.bytes[MSIX_ENABLE] & 0x80 != 0
    }

    pub fn disables_intx(&self) -> bool {
        self.bytes[COMMAND_HIGH] & INTERRUPT_DISABLE != 0
    }

    /// `intx` is whether a legacy interrupt waits, which the status register shows even if it is disabled.
    pub fn read(&self, offset: usize, into: &mut [u8], intx: bool) {
        let bytes = self.bytes.get(offset..).unwrap_or_default().iter().chain(std::iter::repeat(&0xff));
        into.iter_mut().zip(bytes).for_each(|(into, byte)| *into = *byte);
        if let Some(status) = STATUS.checked_sub(offset).and_then(|at| into.get_mut(at)).filter(|_| intx) {
            *status |= INTERRUPT_STATUS;
        }
    }

    /// Returns whether the write resets the function.
    pub fn write(&mut self, offset: usize, from: &[u8]) -> bool {
        let mut resets = false;
        for (at, &byte) in (offset..SIZE).zip(from) {
            let old = self.bytes[at];
            self.bytes[at] = old & !self.writable[at] | byte & self.writable[at];
            match at {
                START_FLR => resets |= self.flr && byte & 0x80 != 0,
                // From D3hot back to D0.
                POWER_STATE => resets |= old & (NO_SOFT_RESET | 3) == 3 && byte & 3 == 0,
                VPD_FLAG => self.access_vpd(),
                _ => {}
            }
        }
        resets
    }

    /// Ends a VPD access at once by flipping its flag. Writes change nothing.
    fn access_vpd(&mut self) {
        let address =
            usize::from(u16::from_le_bytes([self.bytes[VPD_FLAG - 1], self.bytes[VPD_FLAG] & 0x7f]));
        self.bytes[VPD_FLAG] ^= 0x80;
        for byte in 0..4 {
            self.bytes[VPD + 4 + byte] = self.vpd.get(address + byte).copied().unwrap_or(0);
        }
    }
}

/// The card's name, then its part number and a checksum, then the end tag.
fn vital_product_data(identity: &Identity) -> Vec<u8> {
    let (name, part) = (identity.name.as_bytes(), identity.part_number.as_bytes());
    let fields = [b"PN", &[part.len() as u8][..], part, b"RV\x01"].concat();
    let mut vpd = [&[0x82, name.len() as u8, 0], name, &[0x90, fields.len() as u8 + 1, 0], &fields].concat();
    vpd.extend([vpd.iter().fold(0, |sum: u8, byte| sum.wrapping_sub(*byte)), 0x78]);
    vpd
}
