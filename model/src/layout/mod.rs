//! Tables of named fields for everything that crosses the bus.
//!
//! The model reads and writes structures only through these tables, and traces are printed and
//! compared by them. Offsets and bit numbers are those of big-endian words, as in Linux's headers.

/// Declares a module that holds one constant for each field, and their [`Layout`].
///
/// `NAME = OFFSET[HIGH:LOW]` names bits of the dword at `OFFSET`; of the qword there if `HIGH` is
/// above 31; and a run of bytes if it is above 63.
macro_rules! layout {
    (
        $(#[$doc:meta])*
        $module:ident, $size:literal $(, $part:literal = $inner:ident at $base:literal)* {
            $($name:ident = $offset:literal[$high:literal:$low:literal] $($kind:ident)?;)*
        }
    ) => {
        $(#[$doc])*
        pub mod $module {
            use $crate::layout::{Field, Layout};

            /// The structure's size in bytes.
            pub const SIZE: usize = $size;
            $(
                #[doc = concat!("Bits ", $high, " to ", $low, " at ", stringify!($offset), ".")]
                pub const $name: Field = Field::new(stringify!($name), $offset, $high, $low)
                    $(.of_kind($crate::layout::Kind::$kind))?;
            )*
            /// All the fields.
            pub static LAYOUT: Layout = Layout {
                name: stringify!($module),
                size: SIZE,
                own: &[$($name),*],
                parts: &[$(($part, $base, &super::$inner::LAYOUT)),*],
            };
        }
    };
}

pub mod boot;
pub mod command;
pub mod context;
pub mod ethernet;
pub mod mad;
pub mod queue;
pub mod wqe;

/// What a field holds, which decides whether two drivers should agree on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A setting or a size.
    Value,
    /// An address, or something else that depends only on where things lie.
    Address,
    /// An object's number or a key.
    Number,
}

/// Some bits of a structure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    name: &'static str,
    offset: usize,
    high: u32,
    low: u32,
    kind: Kind,
}

impl Field {
    const fn new(name: &'static str, offset: usize, high: u32, low: u32) -> Field {
        Field { name, offset, high, low, kind: Kind::Value }
    }

    const fn of_kind(self, kind: Kind) -> Field {
        Field { kind, ..self }
    }

    /// The same field in a structure that starts `base` bytes into another.
    pub const fn at(self, base: usize) -> Field {
        Field { offset: self.offset + base, ..self }
    }

    /// The field's name, in lower case.
    pub fn name(self) -> String {
        self.name.to_ascii_lowercase()
    }

    /// The offset of the field's word or run, and its highest and lowest bit there.
    pub fn position(self) -> (usize, u32, u32) {
        (self.offset, self.high, self.low)
    }

    /// What the field holds.
    pub fn kind(self) -> Kind {
        self.kind
    }

    /// Whether the field is a run of bytes, too wide for [`Field::get`].
    pub fn is_run(self) -> bool {
        self.high > 63
    }

    #[inline]
    fn span(self) -> std::ops::Range<usize> {
        let len = match self.high {
            0..32 => 4,
            32..64 => 8,
            _ => (self.high as usize + 1) / 8,
        };
        self.offset..self.offset + len
    }

    /// The bytes of a run, or of the word that holds the field. Empty if `bytes` ends before them.
    #[inline]
    pub fn bytes(self, bytes: &[u8]) -> &[u8] {
        bytes.get(self.span()).unwrap_or_default()
    }

    #[inline]
    fn word(self, bytes: &[u8]) -> u64 {
        match *self.bytes(bytes) {
            [a, b, c, d] => u32::from_be_bytes([a, b, c, d]).into(),
            [a, b, c, d, e, f, g, h] => u64::from_be_bytes([a, b, c, d, e, f, g, h]),
            _ => 0,
        }
    }

    #[inline]
    fn mask(self) -> u64 {
        (u64::MAX >> (63 - (self.high - self.low).min(63))) << self.low
    }

    /// The field's value; 0 if `bytes` ends before it.
    #[inline]
    pub fn get(self, bytes: &[u8]) -> u64 {
        self.in_place(bytes) >> self.low
    }

    /// The value of a field of at most 32 bits.
    #[inline]
    pub fn get32(self, bytes: &[u8]) -> u32 {
        self.get(bytes) as u32
    }

    /// The field's bits, unshifted: an address whose low bits hold something else.
    #[inline]
    pub fn in_place(self, bytes: &[u8]) -> u64 {
        self.word(bytes) & self.mask()
    }

    /// Whether any bit of the field is set.
    #[inline]
    pub fn is_set(self, bytes: &[u8]) -> bool {
        self.in_place(bytes) != 0
    }

    /// Stores the low bits of `value`, as a counter in hardware would.
    #[inline]
    pub fn set(self, bytes: &mut [u8], value: impl Into<u64>) {
        let word = self.word(bytes) & !self.mask() | (value.into() << self.low) & self.mask();
        if let Some(into) = bytes.get_mut(self.span()).filter(|into| into.len() <= 8) {
            into.copy_from_slice(&word.to_be_bytes()[8 - into.len()..]);
        }
    }

    /// Stores as much of `run` as fits at the start of a run of bytes.
    pub fn set_run(self, bytes: &mut [u8], run: &[u8]) {
        let into = bytes.get_mut(self.span()).unwrap_or_default();
        into.iter_mut().zip(run).for_each(|(into, from)| *into = *from);
    }

    /// Copies the field from one structure to another.
    pub fn copy(self, from: &[u8], into: &mut [u8]) {
        if self.is_run() { self.set_run(into, self.bytes(from)) } else { self.set(into, self.get(from)) }
    }
}

/// A structure: its fields, and those of the structures inside it.
#[derive(Debug)]
pub struct Layout {
    /// The structure's name.
    pub name: &'static str,
    /// Its size in bytes.
    pub size: usize,
    own: &'static [Field],
    parts: &'static [(&'static str, usize, &'static Layout)],
}

impl Layout {
    fn visit(&self, prefix: &str, base: usize, visitor: &mut impl FnMut(&str, Field)) {
        self.own.iter().for_each(|field| visitor(prefix, field.at(base)));
        for (name, offset, inner) in self.parts {
            inner.visit(&format!("{prefix}{name}"), base + offset, visitor);
        }
    }

    /// Every field with its full name, in the order of the bits.
    pub fn fields(&self) -> Vec<(String, Field)> {
        let mut fields = Vec::new();
        self.visit("", 0, &mut |prefix, field| fields.push((format!("{prefix}{}", field.name()), field)));
        fields.sort_by_key(|(_, field)| field.span().end * 8 - 1 - field.high as usize);
        fields
    }

    /// A structure with every bit set that some field names.
    pub fn named_bits(&self) -> Vec<u8> {
        let ones = vec![0xff; self.size];
        let mut named = vec![0; self.size];
        self.visit("", 0, &mut |_, field| field.copy(&ones, &mut named));
        named
    }

    /// The offset and the unnamed bits of each dword of `bytes` that has any set.
    pub fn unnamed(&self, bytes: &[u8]) -> Vec<(usize, u32)> {
        let named = self.named_bits();
        (0..bytes.len())
            .step_by(4)
            .map(|offset| {
                let dword = Field::new("", offset, 31, 0);
                (offset, dword.get32(bytes) & !dword.get32(&named))
            })
            .filter(|&(_, bits)| bits != 0)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_fields_share_a_bit_or_leave_their_structure() {
        let mailboxes = command::COMMANDS
            .iter()
            .flat_map(|c| [c.input(0, 0), c.input(1, 0), c.output(0), c.output(2)])
            .flatten();
        let others = [&queue::cqe::LAYOUT, &mad::port_info::LAYOUT, &mad::node_info::LAYOUT];
        let segments = (0..32).flat_map(|opcode| [0, 3, 7].map(|service| wqe::headers(service, opcode)));
        for layout in mailboxes.chain(others).chain(segments.flatten().copied()) {
            let ones = vec![0xff; layout.size];
            let mut seen = vec![0; layout.size];
            for (name, field) in layout.fields() {
                assert!(field.span().end <= layout.size, "{}.{name} is outside", layout.name);
                let mut own = vec![0; layout.size];
                field.copy(&ones, &mut own);
                assert!(own.iter().zip(&seen).all(|(a, b)| a & b == 0), "{}.{name} overlaps", layout.name);
                field.copy(&ones, &mut seen);
            }
        }
    }

    #[test]
    fn unnamed_bits_are_reported_by_dword() {
        let mut bytes = [0; context::srqc::SIZE];
        context::srqc::CQN.set(&mut bytes, 0xff_ffff_u32);
        bytes[0x0d] = 0x10;
        assert_eq!(context::srqc::LAYOUT.unnamed(&bytes), [(0x0c, 0x0010_0000)]);
    }
}
