//! INIT_HCA: where the tables lie in ICM, and which numbers the driver may use.

use std::ops::Range;

use super::Hca;
use crate::figures::{BAR2_SIZE, PAGE, flag, function};
use crate::layout::Field;
use crate::layout::boot::{dev_cap as cap, init_hca as init};
use crate::layout::command::Stage;
use crate::rules::{Checked, only_named_bits, ranged, require, unmodelled};

/// The value of `LOG_EQS` that asks for the system's EQs.
const USE_SYSTEM_EQS: u32 = 0x1f;
/// Linux leaves room for this many EQ contexts, however many it maps.
const EQS_WITH_ROOM: u64 = 128;

/// The objects that have a number. The first four are in the order of their cMPT arrays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Qp,
    Srq,
    Cq,
    Eq,
    Mpt,
}

/// One array in ICM.
#[derive(Clone, Debug)]
struct Array {
    /// The field of INIT_HCA that places it.
    field: Field,
    class: Class,
    base: u64,
    entry: u64,
}

impl Array {
    fn entries(&self, numbers: Range<u32>) -> Range<u64> {
        self.base + u64::from(numbers.start) * self.entry..self.base + u64::from(numbers.end) * self.entry
    }
}

/// The size of a ring's entries, and where their 32 bytes of content start.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct EntryFormat {
    pub log_size: u32,
    pub content: u64,
}

#[derive(Default)]
pub(crate) struct Profile {
    pub mailbox: Vec<u8>,
    /// The numbers that are not reserved, by class.
    numbers: [Range<u32>; 5],
    arrays: Vec<Array>,
    pub uars: Range<u32>,
    /// The MTT table's ICM address, and the offsets in it that are not reserved.
    pub mtt_base: u64,
    pub mtt_offsets: Range<u64>,
    pub cqe: EntryFormat,
    pub eqe: EntryFormat,
}

impl Profile {
    pub fn numbers(&self, class: Class) -> Range<u32> {
        self.numbers[class as usize].clone()
    }

    pub fn get(&self, field: Field) -> u32 {
        field.get32(&self.mailbox)
    }

    pub(super) fn mpt_address(&self, index: u32) -> u64 {
        let table = self.arrays.iter().find(|array| array.field == init::DMPT_BASE);
        table.map_or(0, |table| table.entries(index..index).start)
    }

    /// The numbers, reserved or not, of the objects that have an entry in a range of ICM.
    pub fn tenants(&self, range: &Range<u64>) -> impl Iterator<Item = (Class, Range<u32>)> {
        self.arrays.iter().filter_map(|array| {
            let count = u64::from(self.numbers(array.class).end);
            let first = range.start.saturating_sub(array.base) / array.entry;
            let end = range.end.saturating_sub(array.base).div_ceil(array.entry).min(count);
            (first < end).then_some((array.class, first as u32..end as u32))
        })
    }
}

impl Hca {
    /// INIT_HCA.
    pub fn open(&mut self, mailbox: &[u8]) -> Checked<()> {
        let icm_size = self.icm_size()?;
        self.log.warn(only_named_bits(&init::LAYOUT, mailbox));
        ranged(mailbox, init::VERSION, 2..=2)?;
        let big_endian = cfg!(target_endian = "big").into();
        ranged(mailbox, init::BIG_ENDIAN_HOST, big_endian..=big_endian)?;
        unmodelled(mailbox, &[init::MANAGED_STEERING, init::LOG_UAR_PAGE_SIZE])?;

        let system = init::LOG_EQS.get32(mailbox) == USE_SYSTEM_EQS && self.figures.cap(cap::SYSTEM_EQS) != 0;
        let reserved_uars =
            if system { function::RESERVED_UARS } else { self.figures.cap(cap::RESERVED_UARS) };
        let (eqs, eq_contexts) = if system {
            let all = self.figures.cap(cap::SYSTEM_EQS);
            (function::RESERVED_EQS..function::EQS, ranged(mailbox, init::SYSTEM_EQS, all..=all)?)
        } else {
            // Each reserved UAR holds the doorbells of four EQs.
            let eqs = self.numbers(mailbox, init::LOG_EQS, cap::LOG_RESERVED_EQS, cap::LOG_MAX_EQS)?;
            (eqs.start.max(4 * reserved_uars)..eqs.end, eqs.end)
        };
        let log_uars =
            ranged(mailbox, init::LOG_UARS, reserved_uars.ilog2() + 1..=(BAR2_SIZE / 2 / PAGE).ilog2())?;
        let mut profile = Profile {
            mailbox: mailbox.to_vec(),
            numbers: [
                self.numbers(mailbox, init::LOG_QPS, cap::LOG_RESERVED_QPS, cap::LOG_MAX_QPS)?,
                self.numbers(mailbox, init::LOG_SRQS, cap::LOG_RESERVED_SRQS, cap::LOG_MAX_SRQS)?,
                self.numbers(mailbox, init::LOG_CQS, cap::LOG_RESERVED_CQS, cap::LOG_MAX_CQS)?,
                eqs,
                self.numbers(mailbox, init::LOG_MPTS, cap::LOG_RESERVED_MPTS, cap::LOG_MAX_MPTS)?,
            ],
            arrays: self.arrays(mailbox)?,
            uars: reserved_uars..1 << log_uars,
            mtt_base: init::MTT_BASE.get(mailbox),
            mtt_offsets: 0..0,
            cqe: self.entry_format(
                mailbox,
                init::CQE_64,
                flag::CQE_64,
                init::LOG_CQE_STRIDE,
                cap::CQE_STRIDE,
            )?,
            eqe: self.entry_format(
                mailbox,
                init::EQE_64,
                flag::EQE_64,
                init::LOG_EQE_STRIDE,
                cap::EQE_STRIDE,
            )?,
        };

        let log_groups = ranged(mailbox, init::LOG_MCGS, 0..=self.figures.cap(cap::LOG_MAX_GROUPS))?;
        ranged(mailbox, init::LOG_MCG_HASH_SIZE, 0..=log_groups.min(16))?;
        let groups = 1 << (log_groups + ranged(mailbox, init::LOG_MCG_ENTRY_SIZE, 6..=12)?);
        let reserved_mtts =
            u64::from(self.figures.count(cap::LOG_RESERVED_MTTS) * self.figures.cap(cap::MTT_ENTRY_SIZE));
        let mut tables = vec![
            (init::CMPT_BASE, u64::from(self.figures.cap(cap::CMPT_ENTRY_SIZE)) << 26),
            (init::MCG_BASE, groups),
            (init::MTT_BASE, reserved_mtts),
        ];
        for array in profile.arrays.iter().filter(|array| array.field != init::CMPT_BASE) {
            let count = u64::from(profile.numbers(array.class).end);
            tables.push((
                array.field,
                array.entry * if array.class == Class::Eq { count.min(EQS_WITH_ROOM) } else { count },
            ));
        }
        check_placement(mailbox, &mut tables, icm_size)?;
        // INIT_HCA gives the MTT table no size, so it ends where the next table starts.
        let bases = tables.iter().map(|(field, _)| field.in_place(mailbox));
        let mtt_end = bases.filter(|&base| base > profile.mtt_base).min().unwrap_or(icm_size);
        profile.mtt_offsets = reserved_mtts..mtt_end - profile.mtt_base;

        for array in &profile.arrays {
            let needed =
                if array.class == Class::Eq { eq_contexts } else { profile.numbers(array.class).start };
            let what = format!("a reserved {:?} entry", array.class);
            self.check_backed(array.entries(0..needed), &what)
                .map_err(|failure| failure.in_field(array.field))?;
        }
        for (field, size) in [(init::MCG_BASE, groups), (init::MTT_BASE, reserved_mtts)] {
            let base = field.get(mailbox);
            self.check_backed(base..base + size, "the table").map_err(|failure| failure.in_field(field))?;
        }
        self.objects.profile = profile;
        self.stage = Stage::Open;
        Ok(())
    }

    fn numbers(&self, mailbox: &[u8], field: Field, reserved: Field, most: Field) -> Checked<Range<u32>> {
        let log = ranged(mailbox, field, self.figures.cap(reserved)..=self.figures.cap(most))?;
        Ok(self.figures.count(reserved)..1 << log)
    }

    fn arrays(&self, mailbox: &[u8]) -> Checked<Vec<Array>> {
        let log_reads =
            ranged(mailbox, init::LOG_READS_PER_QP, 0..=self.figures.cap(cap::LOG_MAX_RESPONDER_READS))?;
        let array = |field: Field, class, entry| Array {
            field,
            class,
            base: field.in_place(mailbox),
            entry: self.figures.cap(entry).into(),
        };
        let mut arrays = vec![
            array(init::RDMARC_BASE, Class::Qp, cap::RDMARC_ENTRY_SIZE),
            array(init::QPC_BASE, Class::Qp, cap::QPC_ENTRY_SIZE),
            array(init::AUXC_BASE, Class::Qp, cap::AUXC_ENTRY_SIZE),
            array(init::ALTC_BASE, Class::Qp, cap::ALTC_ENTRY_SIZE),
            array(init::SRQC_BASE, Class::Srq, cap::SRQC_ENTRY_SIZE),
            array(init::CQC_BASE, Class::Cq, cap::CQC_ENTRY_SIZE),
            array(init::EQC_BASE, Class::Eq, cap::EQC_ENTRY_SIZE),
            array(init::DMPT_BASE, Class::Mpt, cap::DMPT_ENTRY_SIZE),
        ];
        arrays[0].entry <<= log_reads;
        // iPXE serves no reads, and leaves their table without a place.
        if init::RDMARC_BASE.in_place(mailbox) == 0 && init::CMPT_BASE.in_place(mailbox) == 0 {
            arrays.remove(0);
        }
        // Whatever the profile, cMPT is four arrays of 2^24 entries.
        for class in [Class::Qp, Class::Srq, Class::Cq, Class::Eq] {
            let part = array(init::CMPT_BASE, class, cap::CMPT_ENTRY_SIZE);
            arrays.push(Array { base: part.base.saturating_add((class as u64 * part.entry) << 24), ..part });
        }
        Ok(arrays)
    }

    fn entry_format(
        &self,
        mailbox: &[u8],
        wide: Field,
        flag: u64,
        stride: Field,
        can_stride: Field,
    ) -> Checked<EntryFormat> {
        let wide = ranged(mailbox, wide, 0..=self.figures.has(flag).into())?;
        Ok(match ranged(mailbox, stride, 0..=3 * self.figures.cap(can_stride))? {
            0 => EntryFormat { log_size: 5 + wide, content: 32 * u64::from(wide) },
            stride => EntryFormat { log_size: 5 + stride, content: 0 },
        })
    }

    /// Checks that an object's number is the driver's to use and is backed in every table.
    pub fn claim(&self, class: Class, number: u32) -> Checked<()> {
        let profile = &self.objects.profile;
        let Range { start, end } = profile.numbers(class);
        require!(
            (start..end).contains(&number),
            OBJECT_NUMBER,
            "the usable numbers start at {start:#x} and end before {end:#x}"
        );
        for array in profile.arrays.iter().filter(|array| array.class == class) {
            let entry = array.entries(number..number + 1);
            self.check_backed(entry.clone(), "its entry").map_err(|failure| failure.in_field(array.field))?;
            // The entry is the card's now, and holds nothing that a driver could read.
            let junk = [0xc7; 32];
            self.bus
                .write(self.icm.translate(entry.start)?, &junk[..junk.len().min(array.entry as usize)])?;
        }
        Ok(())
    }
}

/// Checks that tables of these sizes are aligned, apart, and inside ICM. iPXE found that a ConnectX-2
/// needs the alignment.
fn check_placement(mailbox: &[u8], tables: &mut [(Field, u64)], icm_size: u64) -> Checked<()> {
    tables.sort_by_key(|(field, _)| field.in_place(mailbox));
    let mut previous: Option<(Field, u64)> = None;
    for &(field, size) in tables.iter() {
        let base = field.in_place(mailbox);
        let end = base.saturating_add(size);
        require!(
            base.is_multiple_of(size),
            ICM_LAYOUT in field,
            "{base:#x} is not aligned to the table's size, {size:#x}"
        );
        require!(
            end <= icm_size,
            ICM_LAYOUT in field,
            "the table ends at {end:#x}, past ICM's size, {icm_size:#x}"
        );
        if let Some((other, other_end)) = previous {
            require!(
                base >= other_end,
                ICM_LAYOUT in field,
                "the table overlaps the one at {}",
                other.name()
            );
        }
        previous = Some((field, end));
    }
    Ok(())
}
