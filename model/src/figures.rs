//! What each generation of card reports, and how long it takes. The values are those that owners
//! of real cards have published.

use std::time::Duration;

use crate::layout::Field;
use crate::layout::boot::dev_cap;
use crate::options::{Generation, Options};

pub(crate) const PAGE: u64 = 4096;
pub(crate) const FIRMWARE_PAGES: u64 = 1542;
pub(crate) const CORE_CLOCK_MHZ: u64 = 427;
pub(crate) const BAR0_SIZE: u64 = 1 << 20;
pub(crate) const BAR2_SIZE: u64 = 8 << 20;

/// Registers in BAR0.
pub(crate) mod register {
    pub const ERROR_BUFFER: u64 = 0x1f020;
    pub const ERROR_BUFFER_DWORDS: u64 = 16;
    pub const CLOCK: u64 = 0x78f50;
    pub const MSIX_TABLE: u32 = 0x7c000;
    pub const MSIX_PENDING: u32 = 0x7d000;
    pub const HCR: u64 = 0x80680;
    pub const OWNER: u64 = 0x8069c;
    pub const RESET: u64 = 0xf0010;
    pub const HARDWARE_ID: u64 = 0xf0014;
    pub const CLEAR_INTERRUPT: u64 = 0xf0058;
    /// The bit of the clear register, a 64-bit one, that stands for INTx.
    pub const INTA_PIN: u64 = 63;
    pub const SEMAPHORE: u64 = 0xf03fc;
}

/// QUERY_DEV_CAP as a ConnectX-3 Pro with firmware 2.42.5000 answers it.
#[rustfmt::skip]
const PRO_CAPABILITIES: [u32; 64] = [
    0x00000000, 0x00000000, 0x00000000, 0x00000000, 0x0e0e0618, 0x60180508, 0x08160718, 0x16180309,
    0x60400823, 0x00000400, 0x00070007, 0x0011381f, 0x00010000, 0x802f0102, 0x1e00007f, 0x00008000,
    0xeeff1f9d, 0xf677fbef, 0x20020009, 0x80090310, 0x003e03f0, 0x00200200, 0x00000000, 0x0c030000,
    0x00094017, 0x40114010, 0x00000100, 0x00000080, 0xb5fd0000, 0xfd00e0f4, 0x3000ff01, 0x00000000,
    0x00200100, 0x00010040, 0x00800080, 0x00800040, 0x00080040, 0x3d5b8ec2, 0x00008000, 0x5e5ffff7,
    0x00100000, 0x00000000, 0x00000040, 0x000000fe, 0x00000001, 0x00000000, 0x00000000, 0x00000000,
    0xc0000039, 0x00000000, 0x00081849, 0x04000fa0, 0xc0284200, 0xc0000000, 0x803240fa, 0x00000000,
    0x00000000, 0x00001000, 0x00000000, 0x00000000, 0x00000000, 0x00000000, 0x00000000, 0x00000000,
];

/// Bits of [`dev_cap::FLAGS`].
pub(crate) mod flag {
    pub const MEMORY_WINDOWS: u64 = 1 << 16;
    pub const ETHERNET_SCHEDULER: u64 = 1 << 53;
    pub const SENSING: u64 = 1 << 55;
    pub const MANAGEMENT_EVENTS: u64 = 1 << 59;
    pub const EQE_64: u64 = 1 << 61;
    pub const CQE_64: u64 = 1 << 62;
}

/// What QUERY_FUNC says on a card with system EQs; it overrides QUERY_DEV_CAP.
pub(crate) mod function {
    pub const EQS: u32 = 156;
    pub const RESERVED_EQS: u32 = 28;
    pub const RESERVED_UARS: u32 = 7;
}

/// What tells one generation from another.
#[derive(Debug)]
pub(crate) struct Identity {
    pub name: &'static str,
    pub part_number: &'static str,
    pub board_id: &'static str,
    pub device_id: u16,
    pub revision: u8,
    pub class: u32,
    pub subsystem: u16,
    pub hardware_id: u32,
    pub firmware: [u16; 3],
    pub vectors: u16,
    pub flr: bool,
    /// PCI Express 3 and FDR, against PCI Express 2 and QDR.
    pub third_generation: bool,
    pub port_capabilities: u32,
}

static CX3_PRO: Identity = Identity {
    name: "ConnectX-3 Pro",
    part_number: "MCX354A-FCCT",
    board_id: "MT_1090111019",
    device_id: 0x1007,
    revision: 0,
    class: 0x02_0000,
    subsystem: 0x0003,
    hardware_id: 0x1f7,
    firmware: [2, 42, 5000],
    vectors: 128,
    flr: true,
    third_generation: true,
    port_capabilities: 0x0251_4868,
};

static CX3: Identity = Identity {
    name: "ConnectX-3",
    part_number: "MCX354A-FCBT",
    board_id: "MT_1090120019",
    device_id: 0x1003,
    class: 0x02_8000,
    subsystem: 0x0050,
    hardware_id: 0x1f5,
    firmware: [2, 11, 500],
    ..CX3_PRO
};

static CX2: Identity = Identity {
    name: "ConnectX-2",
    part_number: "MHQH29B-XTR",
    board_id: "MT_0D80120009",
    device_id: 0x673c,
    revision: 0xb0,
    class: 0x0c_0600,
    subsystem: 0x0022,
    hardware_id: 0x190,
    firmware: [2, 9, 1200],
    vectors: 256,
    flr: false,
    third_generation: false,
    port_capabilities: 0x0251_0868,
};

/// How long things take.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    /// How long config space still answers after the write that starts a soft reset.
    pub reset_starts: Duration,
    pub reset_ends: Duration,
    pub run_fw: Duration,
    pub init_hca: Duration,
    pub map_icm: Duration,
    pub link: Duration,
    pub sweep: Duration,
}

#[derive(Clone, Debug)]
pub(crate) struct Figures {
    pub identity: &'static Identity,
    pub capabilities: [u8; dev_cap::SIZE],
    pub timing: Timing,
}

impl Figures {
    pub fn new(options: &Options) -> Figures {
        let identity = match options.card {
            Generation::Cx3Pro => &CX3_PRO,
            Generation::Cx3 => &CX3,
            Generation::Cx2 => &CX2,
        };
        let ms = |fast, real| Duration::from_millis(if options.real_timing { real } else { fast });
        let timing = Timing {
            reset_starts: if options.prompt_silence { Duration::ZERO } else { ms(2, 100) },
            reset_ends: ms(10, 800),
            run_fw: ms(2, if identity.third_generation { 2660 } else { 660 }),
            init_hca: ms(1, 550),
            map_icm: ms(0, 1),
            link: ms(5, 3400),
            sweep: ms(5, 1000),
        };
        let mut capabilities = capabilities(options.card);
        dev_cap::PORTS.set(&mut capabilities, options.port_count() as u64);
        Figures { identity, capabilities, timing }
    }

    pub fn cap(&self, field: Field) -> u32 {
        field.get32(&self.capabilities)
    }

    /// A count that the card reports as its logarithm.
    pub fn count(&self, field: Field) -> u32 {
        1 << self.cap(field)
    }

    pub fn has(&self, flag: u64) -> bool {
        dev_cap::FLAGS.get(&self.capabilities) & flag != 0
    }
}

/// Nobody has published the older cards' mailboxes, so they are the Pro's with the known differences.
fn capabilities(card: Generation) -> [u8; dev_cap::SIZE] {
    use dev_cap::*;
    let mut caps = [0; SIZE];
    caps.chunks_exact_mut(4)
        .zip(PRO_CAPABILITIES)
        .for_each(|(into, dword)| into.copy_from_slice(&dword.to_be_bytes()));
    let old = flag::MEMORY_WINDOWS | flag::ETHERNET_SCHEDULER;
    let (lacks, differences): (u64, &[(Field, u32)]) = match card {
        Generation::Cx3Pro => return caps,
        Generation::Cx3 => (
            old,
            &[(LOG_MAX_EQS, 5), (RESERVED_UARS, 7), (LOG_RESERVED_MTTS, 5), (MEMORY_FLAGS, 0x0010_4cc0)],
        ),
        Generation::Cx2 => (
            old | flag::SENSING | flag::MANAGEMENT_EVENTS | flag::EQE_64 | flag::CQE_64,
            &[
                (LOG_RESERVED_MPTS, 4),
                (LOG_RESERVED_MTTS, 4),
                (LOG_MAX_PDS, 23),
                (MEMORY_FLAGS, 0xcc0),
                (RESERVED_LKEY, 0x500),
                (TIMESTAMPS, 0),
            ],
        ),
    };
    // These dwords announce what later firmware added.
    for later in [0x24..0x28, 0x5c..0x60, 0x6c..0x80, 0x9c..0xa0, 0xa8..SIZE] {
        caps[later].fill(0);
    }
    let flags = FLAGS.get(&caps) & !lacks;
    FLAGS.set(&mut caps, flags);
    differences.iter().for_each(|&(field, value)| field.set(&mut caps, value));
    caps
}
