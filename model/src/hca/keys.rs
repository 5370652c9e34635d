//! Memory regions: keys, rights and bounds.

use std::ops::Range;

use super::pages::Pages;
use super::{Class, Hca, not_owned};
use crate::figures::PAGE;
use crate::layout::Field;
use crate::layout::boot::dev_cap;
use crate::layout::context::mpt;
use crate::layout::queue::syndrome;
use crate::layout::wqe::{data, fast_register};
use crate::rules::{Checked, Failure, only_named_bits, ranged, require, unmodelled};

/// The statuses of an MPT. Linux hands over an ordinary region as `SOFTWARE`.
pub(super) const VALID: u32 = 0x0;
pub(super) const FREE: u32 = 0x3;
const SOFTWARE: u32 = 0xf;
const PAGE_SIZES: std::ops::RangeInclusive<u32> = 9..=31;
const MAX_PAGE_LIST: u64 = 511;
/// A status of HW2SW_MPT.
const REGION_HAS_WINDOWS: u8 = 0x21;

pub(crate) type Mpt = [u8; mpt::SIZE];

/// One gather or scatter entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    /// Its address in the region.
    pub address: u64,
    /// The region's key.
    pub lkey: u32,
    /// Its length in bytes.
    pub len: u32,
}

impl Segment {
    pub(crate) fn parse(entry: &[u8]) -> Segment {
        // A count of 0 means 2 GiB.
        let len = match data::BYTE_COUNT.get32(entry) {
            0 => 1 << 31,
            len => len,
        };
        Segment { address: data::ADDRESS.get(entry), lkey: data::LKEY.get32(entry), len }
    }
}

/// On whose behalf a key is used.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Domain {
    pub pd: u32,
    /// A window of type 2 serves only the QP that bound it.
    pub qpn: u32,
    /// Whether the reserved lkey, which stands for all bus addresses, is allowed.
    pub privileged: bool,
}

/// Where an access to a region starts.
pub(crate) enum Place {
    Bus(u64),
    Paged(Pages, u64),
}

impl Hca {
    /// SW2HW_MPT.
    pub fn create_region(&mut self, index: u32, mailbox: &[u8]) -> Checked<()> {
        require!(self.objects.mpts.get(index).is_none(), OBJECT_STATE, "the card already owns it");
        self.claim(Class::Mpt, index)?;
        self.log.warn(only_named_bits(&mpt::LAYOUT, mailbox));
        unmodelled(mailbox, &[mpt::MTT_REPEAT, mpt::FIRST_BYTE_OFFSET])?;
        ranged(mailbox, mpt::WINDOWS, 0..=0)?;
        self.check_pd(mailbox, mpt::PD)?;
        let key = mpt::KEY.get32(mailbox);
        require!(
            self.mpt_index(key.rotate_left(8)) == index,
            FIELD_RANGE in mpt::KEY,
            "{key:#x} names another entry"
        );

        let status = mpt::STATUS.get32(mailbox);
        require!(
            matches!(status, VALID | FREE | SOFTWARE),
            FIELD_RANGE in mpt::STATUS,
            "{status:#x} is no status"
        );
        let mtts = if !mpt::REGION.is_set(mailbox) {
            self.check_window(mailbox)?;
            None
        } else if unmodelled(mailbox, &[mpt::BOUND_TO_QP]).map(|()| status)? == FREE {
            Some(ranged(mailbox, mpt::MTT_COUNT, 1..=u32::MAX)?.into())
        } else if mpt::PHYSICAL.is_set(mailbox) {
            None
        } else {
            let log_page = ranged(mailbox, mpt::LOG_PAGE_SIZE, PAGE_SIZES)?;
            Some(pages_spanned(mpt::START.get(mailbox), mpt::LENGTH.get(mailbox), log_page))
        };
        if let Some(count) = mtts {
            self.check_mtts(mpt::MTT_ADDRESS.get(mailbox), count)
                .map_err(|failure| failure.in_field(mpt::MTT_ADDRESS))?;
        }
        let mut region = [0; mpt::SIZE];
        region.copy_from_slice(mailbox);
        mpt::STATUS.set(&mut region, if status == FREE { FREE } else { VALID });
        self.objects.mpts.insert(index, region);
        self.objects.released_mpts.remove(&index);
        Ok(())
    }

    /// QUERY_MPT.
    pub fn query_region(&mut self, index: u32) -> Checked<Vec<u8>> {
        let region = *self.objects.mpts.get(index).ok_or_else(not_owned)?;
        Ok(self.with_junk(&mpt::LAYOUT, &region))
    }

    /// HW2SW_MPT. The entry is left in ICM, where Linux edits it to register the region again.
    pub fn destroy_region(&mut self, index: u32) -> Checked<Vec<u8>> {
        let context = self.query_region(index)?;
        if mpt::WINDOWS.is_set(&context) {
            return Err(Failure::Code(REGION_HAS_WINDOWS));
        }
        self.unbind_window(index);
        let mut entry = self.objects.mpts.remove(index).ok_or_else(not_owned)?;
        mpt::STATUS.set(&mut entry, SOFTWARE);
        self.objects.released_mpts.insert(index);
        self.objects.last_released_mpt = Some((index, entry));
        self.bus.write(self.mpt_in_icm(index)?, &entry).map(|()| context)
    }

    /// SYNC_TPT: the card takes up each released entry whose status software has set to valid in ICM.
    pub fn sync_regions(&mut self) -> Checked<()> {
        if self.bus.blind {
            // A trace lacks those writes. Linux makes them to the entry that it has just taken back.
            let last = self
                .objects
                .last_released_mpt
                .take()
                .filter(|(index, _)| self.objects.released_mpts.contains(index));
            return last.map_or(Ok(()), |(index, entry)| self.create_region(index, &entry));
        }
        for index in self.objects.released_mpts.clone() {
            let mut entry = [0; mpt::SIZE];
            self.bus.read(self.mpt_in_icm(index)?, &mut entry)?;
            if mpt::STATUS.get32(&entry) == VALID {
                self.create_region(index, &entry)?;
            }
        }
        Ok(())
    }

    fn mpt_in_icm(&self, index: u32) -> Checked<u64> {
        self.icm.translate(self.objects.profile.mpt_address(index))
    }

    pub(super) fn mpt_index(&self, key: u32) -> u32 {
        key.rotate_right(8) & self.objects.profile.numbers(Class::Mpt).end.wrapping_sub(1)
    }

    /// Checks a key, its domain, one of its rights and its bounds.
    #[inline]
    pub fn locate(&self, domain: Domain, right: Field, segment: Segment) -> Checked<Place> {
        let Segment { address, lkey: key, len } = segment;
        let local = || [mpt::LOCAL_READ, mpt::LOCAL_WRITE].contains(&right);
        if domain.privileged && key == self.figures.cap(dev_cap::RESERVED_LKEY) && local() {
            return Ok(Place::Bus(address));
        }
        let refused = || Failure::Code(syndrome::LOCAL_PROTECTION);
        let region = self.objects.mpts.get(self.mpt_index(key)).ok_or_else(refused)?;
        let start = mpt::START.get(region);
        let end = address.checked_sub(start).and_then(|offset| offset.checked_add(len.into()));
        let allowed = mpt::KEY.get32(region) == key.rotate_right(8)
            && mpt::STATUS.get32(region) == VALID
            && mpt::PD.get32(region) == domain.pd
            && right.is_set(region)
            && end.is_some_and(|end| end <= mpt::LENGTH.get(region) || mpt::WHOLE_SPACE.is_set(region));
        if !allowed {
            return Err(refused());
        }
        if !mpt::REGION.is_set(region) {
            return self.locate_in_window(domain, region, segment);
        } else if mpt::PHYSICAL.is_set(region) {
            return Ok(Place::Bus(address));
        }
        let pages =
            Pages { mtt: mpt::MTT_ADDRESS.get(region), log_size: mpt::LOG_PAGE_SIZE.get(region) as u8 };
        Ok(Place::Paged(pages, address - (start >> pages.log_size << pages.log_size)))
    }

    #[inline]
    fn access(
        &self,
        (domain, right): (Domain, Field),
        segment: Segment,
        mut each: impl FnMut(u64, Range<usize>) -> Checked<()>,
    ) -> Checked<()> {
        match self.locate(domain, right, segment)? {
            Place::Bus(iova) => each(iova, 0..segment.len as usize),
            Place::Paged(pages, offset) => self.walk(pages, offset, segment.len as usize, each),
        }
    }

    pub fn read_region(
        &self,
        rights: (Domain, Field),
        lkey: u32,
        address: u64,
        into: &mut [u8],
    ) -> Checked<()> {
        let segment = Segment { address, lkey, len: into.len() as u32 };
        self.access(rights, segment, |iova, part| self.bus.read(iova, &mut into[part]))
    }

    pub fn write_region(&self, rights: (Domain, Field), lkey: u32, address: u64, from: &[u8]) -> Checked<()> {
        let segment = Segment { address, lkey, len: from.len() as u32 };
        self.access(rights, segment, |iova, part| self.bus.write(iova, &from[part]))
    }

    /// Writes `bytes` at `offset` in a message that a list of entries receives.
    pub fn scatter(
        &self,
        domain: Domain,
        list: impl Iterator<Item = Segment>,
        offset: u64,
        mut bytes: &[u8],
    ) -> Checked<()> {
        let mut skip = offset;
        for segment in list {
            let room = u64::from(segment.len).saturating_sub(skip);
            let (now, later) = bytes.split_at(bytes.len().min(room as usize));
            if !now.is_empty() {
                self.write_region(
                    (domain, mpt::LOCAL_WRITE),
                    segment.lkey,
                    segment.address.wrapping_add(skip),
                    now,
                )?;
            }
            skip = skip.saturating_sub(segment.len.into());
            bytes = later;
        }
        if bytes.is_empty() { Ok(()) } else { Err(Failure::Code(syndrome::LOCAL_LENGTH)) }
    }

    /// Runs a fast-register WQE: the card copies the page list to the region's MTTs.
    pub fn fast_register(&mut self, pd: u32, segment: &[u8]) -> Checked<()> {
        use fast_register as wqe;
        let key = wqe::KEY.get32(segment);
        let index = self.mpt_index(key);
        let mut region = *self.objects.mpts.get(index).ok_or(Failure::Code(syndrome::BIND))?;
        let log_page = ranged(segment, wqe::LOG_PAGE_SIZE, PAGE_SIZES)?;
        unmodelled(segment, &[wqe::OFFSET])?;
        let count = pages_spanned(wqe::START.get(segment), wqe::LENGTH.get(segment), log_page);
        let remote =
            [wqe::REMOTE_READ, wqe::REMOTE_WRITE, wqe::ATOMIC].iter().any(|right| right.is_set(segment));
        let allowed = mpt::FAST_REGISTER.is_set(&region)
            && mpt::STATUS.get32(&region) == FREE
            && mpt::PD.get32(&region) == pd
            && (!remote || mpt::REMOTE_ACCESS.is_set(&region))
            && count <= mpt::MTT_COUNT.get(&region);
        if !allowed {
            return Err(Failure::Code(syndrome::BIND));
        }

        let list = wqe::PAGE_LIST.get(segment);
        require!(
            list.is_multiple_of(64) && count <= MAX_PAGE_LIST && list % PAGE + count * 8 <= PAGE,
            PAGE_LIST in wqe::PAGE_LIST,
            "{count} entries at {list:#x}: it takes at most {MAX_PAGE_LIST}, 64-byte aligned and in one page"
        );
        let mut entries = vec![0; count as usize * 8];
        self.bus.read(list, &mut entries)?;
        self.store_mtts(mpt::MTT_ADDRESS.get(&region), &entries)?;
        for (from, into) in [
            (wqe::ATOMIC, mpt::ATOMIC),
            (wqe::REMOTE_WRITE, mpt::REMOTE_WRITE),
            (wqe::REMOTE_READ, mpt::REMOTE_READ),
            (wqe::LOCAL_WRITE, mpt::LOCAL_WRITE),
            (wqe::LOCAL_READ, mpt::LOCAL_READ),
            (wqe::START, mpt::START),
            (wqe::LENGTH, mpt::LENGTH),
            (wqe::LOG_PAGE_SIZE, mpt::LOG_PAGE_SIZE),
        ] {
            into.set(&mut region, from.get(segment));
        }
        mpt::KEY.set(&mut region, key.rotate_right(8));
        mpt::STATUS.set(&mut region, VALID);
        self.objects.mpts.insert(index, region);
        Ok(())
    }

    /// Invalidates a key, if its region allows that at all, and has the permission in `right`. A free region stays free.
    pub fn invalidate(&mut self, pd: u32, key: u32, right: Field) -> Checked<()> {
        let index = self.mpt_index(key);
        let region = self.objects.mpts.get_mut(index).filter(|region| {
            mpt::PD.get32(*region) == pd
                && mpt::INVALIDATE.is_set(*region)
                && right.is_set(*region)
                && !mpt::PHYSICAL.is_set(*region)
                && !mpt::WINDOWS.is_set(*region)
                && (mpt::STATUS.get32(*region) == FREE || mpt::KEY.get32(*region) == key.rotate_right(8))
        });
        mpt::STATUS.set(region.ok_or(Failure::Code(syndrome::BIND))?, FREE);
        self.unbind_window(index);
        Ok(())
    }
}

fn pages_spanned(start: u64, length: u64, log_page: u32) -> u64 {
    (start & ((1 << log_page) - 1)).saturating_add(length).div_ceil(1 << log_page)
}
