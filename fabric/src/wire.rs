//! Fields of management datagrams (MADs), placed as the InfiniBand specification's tables place them.
//!
//! Every field lies within the 256 bytes that each datagram has, so no input can make a read fail.

use mlx4_vfio::{Gid, MadHeader, Mtu, Qpn};

pub(crate) type Bytes = [u8; 256];

#[derive(Clone, Copy)]
pub(crate) struct Field {
    /// From the first byte's highest bit.
    start: usize,
    width: usize,
}

/// `width` bits, from `bit` of `byte`. Bit 0 is the highest.
pub(crate) const fn field(byte: usize, bit: usize, width: usize) -> Field {
    assert!(byte * 8 + bit + width <= size_of::<Bytes>() * 8 && width <= 128);
    Field { start: byte * 8 + bit, width }
}

impl Field {
    fn bits(self) -> impl DoubleEndedIterator<Item = (usize, u8)> {
        (self.start..self.start + self.width).map(|bit| (bit / 8, 0x80 >> (bit % 8)))
    }

    /// The type must be as wide as the field.
    pub(crate) fn get<T: TryFrom<u128> + Default>(self, bytes: &Bytes) -> T {
        let value =
            self.bits().fold(0, |value, (byte, mask)| value << 1 | u128::from(bytes[byte] & mask != 0));
        T::try_from(value).unwrap_or_default()
    }

    pub(crate) fn gid(self, bytes: &Bytes) -> Gid {
        Gid(self.get::<u128>(bytes).to_be_bytes())
    }

    pub(crate) fn qpn(self, bytes: &Bytes) -> Option<Qpn> {
        Qpn::new(self.get(bytes)).ok()
    }

    pub(crate) fn mtu(self, bytes: &Bytes) -> Option<Mtu> {
        Mtu::from_bytes(128_u32.checked_shl(self.get(bytes))?).ok()
    }

    /// Stores the low bits of `value` in a field that is still zero.
    pub(crate) fn set(self, bytes: &mut Bytes, value: impl Into<u128>) {
        let value = value.into();
        for (nth, (byte, mask)) in self.bits().rev().enumerate() {
            bytes[byte] |= if value >> nth & 1 != 0 { mask } else { 0 };
        }
    }

    pub(crate) fn set_gid(self, bytes: &mut Bytes, gid: Gid) {
        self.set(bytes, u128::from_be_bytes(gid.0));
    }
}

/// Of both classes here.
const CLASS_VERSION: u8 = 2;

pub(crate) fn header(class: u8, method: u8, attribute: u16, transaction: u64) -> Bytes {
    let (mut bytes, mut header) = ([0; _], MadHeader::new(class, CLASS_VERSION, method, attribute));
    header.transaction = transaction;
    header.write_to(&mut bytes);
    bytes
}

pub(crate) fn edit_header(bytes: &mut Bytes, change: impl FnOnce(&mut MadHeader)) {
    let mut header = MadHeader::of(bytes);
    change(&mut header);
    header.write_to(bytes);
}

pub(crate) fn has_known_versions(bytes: &Bytes) -> bool {
    matches!(MadHeader::of(bytes), MadHeader { base_version: 1, class_version: CLASS_VERSION, .. })
}
