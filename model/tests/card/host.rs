//! The least driver that will do: raw registers, one block of memory, and no clean-up.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use mlx4_model::layout::Field;
use mlx4_model::layout::boot::{init_hca, page};
use mlx4_model::layout::command::{Command, hcr};
use mlx4_model::layout::mad::{ATTRIBUTE_DATA, port_info, smp};
use mlx4_model::{Card, HostMemory};

pub const BASE: u64 = 0x1000_0000;
pub const HCR: u64 = 0x80680;
pub const SEMAPHORE: u64 = 0xf03fc;
pub const MTT_BASE: u64 = 1 << 32;
const INBOX: u64 = BASE;
const OUTBOX: u64 = BASE + 0x1000;
/// The size of ICM after cMPT.
const TABLES: u64 = 0x10_0000;

pub struct Memory(Mutex<Vec<u8>>);

impl Memory {
    pub fn new(size: usize) -> Arc<Memory> {
        Arc::new(Memory(Mutex::new(vec![0; size])))
    }
}

impl HostMemory for Memory {
    fn size(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    fn read(&self, offset: usize, into: &mut [u8]) {
        into.copy_from_slice(&self.0.lock().unwrap()[offset..][..into.len()]);
    }

    fn write(&self, offset: usize, from: &[u8]) {
        self.0.lock().unwrap()[offset..][..from.len()].copy_from_slice(from);
    }
}

/// A structure of `size` bytes with these fields set. Later values win.
pub fn build(size: usize, values: &[(Field, u64)]) -> Vec<u8> {
    let mut bytes = vec![0; size];
    values.iter().for_each(|&(field, value)| field.set(&mut bytes, value));
    bytes
}

pub struct Host {
    pub card: Card,
    memory: Arc<Memory>,
    free: u64,
    toggle: bool,
    /// The bus address of ICM's tables, of which the MTTs are the first.
    pub tables: u64,
    pub next_mtt: u64,
    pub next_number: u32,
    /// How many broken rules the test has expected.
    seen: usize,
}

impl Host {
    pub fn new(options: &str) -> Host {
        Host::on(Card::new(&format!("clock=virtual,{options}").parse().unwrap()))
    }

    pub fn on(card: Card) -> Host {
        let memory = Memory::new(48 << 20);
        card.map_dma(BASE, memory.clone()).unwrap();
        card.config_write(4, &[6, 0]);
        let free = OUTBOX + 0x1000;
        Host { card, memory, free, toggle: false, tables: 0, next_mtt: 0x200, next_number: 0x100, seen: 0 }
    }

    /// A card whose ports are active, with LIDs 0x11 and 0x12.
    pub fn active(options: &str) -> Host {
        let mut host = Host::new(&format!("manager=on,{options}"));
        host.open();
        host.start_ports();
        host
    }

    pub fn alloc(&mut self, size: u64) -> u64 {
        let iova = self.free.next_multiple_of(size.next_power_of_two().min(1 << 20));
        self.free = iova + size;
        iova
    }

    pub fn read(&self, iova: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.read((iova - BASE) as usize, &mut bytes);
        bytes
    }

    pub fn write(&self, iova: u64, bytes: &[u8]) {
        self.memory.write((iova - BASE) as usize, bytes);
    }

    pub fn register(&self, offset: u64) -> u32 {
        let mut dword = [0; 4];
        self.card.bar_read(0, offset, &mut dword);
        u32::from_be_bytes(dword)
    }

    pub fn run(&self, milliseconds: u64) {
        self.card.sleep(Duration::from_millis(milliseconds));
    }

    /// Forgets the toggle and enables the card again, after a reset.
    pub fn restart(&mut self) {
        self.toggle = false;
        self.card.config_write(4, &[6, 0]);
    }

    pub fn post(&mut self, name: &str, in_modifier: u32, in_param: u64, more: &[(Field, u64)]) {
        self.toggle = !self.toggle;
        let fields = [
            (hcr::OPCODE, Command::by_name(name).unwrap().opcode.into()),
            (hcr::IN_MODIFIER, in_modifier.into()),
            (hcr::IN_PARAM, in_param),
            (hcr::OUT_PARAM, OUTBOX),
            (hcr::TOGGLE, self.toggle.into()),
            (hcr::GO, 1),
        ];
        for (nth, dword) in build(hcr::SIZE, &[&fields, more].concat()).chunks(4).enumerate() {
            self.card.bar_write(0, HCR + 4 * nth as u64, dword);
        }
    }

    /// The status of the posted command, unless it hangs.
    pub fn wait(&self) -> Option<u8> {
        (0..200_000).find_map(|_| {
            self.card.sleep(Duration::from_micros(50));
            Some(self.register(HCR + 0x18)).filter(|last| last & 1 << 23 == 0).map(|last| (last >> 24) as u8)
        })
    }

    pub fn immediate(&mut self, name: &str, op_modifier: u64, in_modifier: u32, in_param: u64) -> u8 {
        self.post(name, in_modifier, in_param, &[(hcr::OP_MODIFIER, op_modifier)]);
        self.wait().unwrap()
    }

    pub fn command(&mut self, name: &str, op_modifier: u64, in_modifier: u32, mailbox: &[u8]) -> u8 {
        self.write(INBOX, &[0; 0x1000]);
        self.write(INBOX, mailbox);
        self.immediate(name, op_modifier, in_modifier, INBOX)
    }

    /// Runs a command that must succeed, and returns its output mailbox.
    #[track_caller]
    pub fn ok(&mut self, name: &str, in_modifier: u32, mailbox: &[u8]) -> Vec<u8> {
        assert_eq!(self.command(name, 0, in_modifier, mailbox), 0, "{name}: {:?}", self.card.violations());
        self.read(OUTBOX, 0x1000)
    }

    /// Asserts that the card enforced exactly one more rule, and which.
    #[track_caller]
    pub fn broke(&mut self, rule: &str, field: Option<&str>) {
        self.expect((rule, field, false));
    }

    /// The same for a warning.
    #[track_caller]
    pub fn warned(&mut self, rule: &str, field: Option<&str>) {
        self.expect((rule, field, true));
    }

    #[track_caller]
    fn expect(&mut self, expected: (&str, Option<&str>, bool)) {
        let violations = self.card.violations();
        let new: Vec<_> =
            violations[self.seen..].iter().map(|v| (v.rule, v.field.as_deref(), v.is_warning)).collect();
        assert_eq!(new, [expected], "{violations:#?}");
        assert!(!violations[self.seen].object.is_empty());
        self.seen += 1;
    }

    /// Expects whatever rules have been broken so far.
    pub fn forgive(&mut self) {
        self.seen = self.card.violations().len();
    }

    pub fn lend(&mut self, name: &str, address: u64, size: u64) -> u64 {
        let iova = self.alloc(size);
        let entry = [
            (page::ICM_ADDRESS, address),
            (page::BUS_ADDRESS, iova >> 12),
            (page::LOG_PAGES, (size >> 12).ilog2().into()),
        ];
        let pieces = size.div_ceil(1 << 20);
        let list: Vec<u8> = (0..pieces)
            .flat_map(|nth| {
                let piece = [(page::BUS_ADDRESS, (iova >> 12) + nth * 256), (page::LOG_PAGES, 8)];
                build(page::SIZE, &[&entry[..], if pieces > 1 { &piece[..] } else { &[] }].concat())
            })
            .collect();
        self.ok(name, pieces as u32, &list);
        iova
    }

    pub fn start_firmware(&mut self) {
        self.lend("MAP_FA", 0, 7 << 20);
        self.ok("RUN_FW", 0, &[]);
    }

    /// Maps ICM for 512 of each object, apart from the cMPT entries of QPs from 256 on.
    pub fn map_icm(&mut self) {
        assert_eq!(self.immediate("SET_ICM_SIZE", 0, 0, MTT_BASE + TABLES), 0);
        self.lend("MAP_ICM_AUX", 0, 9 << 20);
        for (array, size) in [(0, 0x4000), (1, 0x8000), (2, 0x8000), (3, 0x1000)] {
            self.lend("MAP_ICM", array << 30, size);
        }
        self.tables = self.lend("MAP_ICM", MTT_BASE, TABLES);
    }

    pub fn profile(changes: &[(Field, u64)]) -> Vec<u8> {
        use init_hca::*;
        let at = |offset: u64| self::MTT_BASE + offset;
        let fields = [
            (VERSION, 2),
            (MTT_BASE, at(0)),
            (RDMARC_BASE, at(0x8_0000) >> 5),
            (QPC_BASE, at(0xa_0000) >> 5),
            (SRQC_BASE, at(0xc_0000) >> 5),
            (CQC_BASE, at(0xd_0000) >> 5),
            (ALTC_BASE, at(0xe_0000)),
            (DMPT_BASE, at(0xe_8000)),
            (MCG_BASE, at(0xf_0000)),
            (EQC_BASE, at(0xf_8000) >> 5),
            (AUXC_BASE, at(0xf_c000)),
            (LOG_QPS, 9),
            (LOG_SRQS, 9),
            (LOG_CQS, 9),
            (LOG_EQS, 5),
            (LOG_MPTS, 9),
            (LOG_READS_PER_QP, 2),
            (LOG_MCGS, 4),
            (LOG_MCG_HASH_SIZE, 3),
            (LOG_MCG_ENTRY_SIZE, 7),
            (LOG_UARS, 10),
        ];
        build(SIZE, &[&fields, changes].concat())
    }

    pub fn open(&mut self) {
        self.start_firmware();
        self.map_icm();
        self.ok("INIT_HCA", 0, &Host::profile(&[]));
        self.create_eq();
    }

    pub fn start_ports(&mut self) {
        self.ok("INIT_PORT", 1, &[]);
        self.ok("INIT_PORT", 2, &[]);
        self.run(20);
    }

    /// Gets a port's PortInfo, or sets it if there are changes. Returns the MAD's status and the attribute.
    pub fn port_info(&mut self, port: u32, changes: &[(Field, u64)]) -> (u64, Vec<u8>) {
        let header =
            [(smp::BASE_VERSION, 1), (smp::CLASS, 1), (smp::CLASS_VERSION, 1), (smp::ATTRIBUTE, 0x15)];
        let mut mad =
            self.ok("MAD_IFC", port, &build(smp::SIZE, &[&header[..], &[(smp::METHOD, 1)]].concat()));
        if !changes.is_empty() {
            smp::METHOD.set(&mut mad, 2_u8);
            for &(field, value) in
                [(port_info::STATE, 0), (port_info::PHYSICAL_STATE, 0)].iter().chain(changes)
            {
                field.at(ATTRIBUTE_DATA).set(&mut mad, value);
            }
            mad = self.ok("MAD_IFC", port, &mad[..smp::SIZE]);
        }
        (smp::STATUS.get(&mad), smp::DATA.bytes(&mad).to_vec())
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(
                self.card.violations()[self.seen..],
                [],
                "rules that the test did not expect to break"
            );
        }
    }
}
