//! Memory windows: keys that a work request points at a part of a region.
//!
//! Linux shows the entries and the WQE. What a bind must satisfy is from the InfiniBand specification, section 10.6.7.

use super::Hca;
use super::keys::{Domain, FREE, Mpt, Place, Segment, VALID};
use crate::layout::boot::init_hca;
use crate::layout::context::mpt;
use crate::layout::queue::syndrome;
use crate::layout::wqe::bind;
use crate::rules::{Checked, Failure, ranged, require};

const REFUSED: Failure = Failure::Code(syndrome::BIND);

impl Hca {
    /// For SW2HW_MPT. A window of type 1 starts valid and empty, and one of type 2 free.
    pub(super) fn check_window(&self, entry: &[u8]) -> Checked<()> {
        require!(
            self.objects.profile.get(init_hca::MEMORY_WINDOWS) != 0,
            FIELD_RANGE in mpt::REGION,
            "INIT_HCA did not turn memory windows on"
        );
        let status = if mpt::BOUND_TO_QP.is_set(entry) { FREE } else { VALID };
        ranged(entry, mpt::STATUS, status..=status)?;
        require!(!mpt::LENGTH.is_set(entry), FIELD_RANGE in mpt::LENGTH, "a new window is empty");
        Ok(())
    }

    /// Runs a bind WQE. A length of zero unbinds a window of type 1.
    pub fn bind_window(&mut self, domain: Domain, wqe: &[u8]) -> Checked<()> {
        let (rkey, lkey) = (bind::RKEY.get32(wqe), bind::LKEY.get32(wqe));
        let (start, length, is_zero_based) =
            (bind::START.get(wqe), bind::LENGTH.get(wqe), bind::ZERO_BASED.is_set(wqe));
        let (index, region_index, is_type_2) =
            (self.mpt_index(rkey), self.mpt_index(lkey), bind::TYPE_2.is_set(wqe));
        let mut window = *self.objects.mpts.get(index).ok_or(REFUSED)?;
        let window_fits = !mpt::REGION.is_set(&window)
            && mpt::PD.get32(&window) == domain.pd
            && mpt::BOUND_TO_QP.is_set(&window) == is_type_2
            && if is_type_2 { mpt::STATUS.get32(&window) == FREE && length > 0 } else { !is_zero_based };
        let region_fits = |region: &Mpt| {
            let end = start.checked_sub(mpt::START.get(region)).and_then(|offset| offset.checked_add(length));
            let writes = bind::REMOTE_WRITE.is_set(wqe) || bind::ATOMIC.is_set(wqe);
            mpt::KEY.get32(region) == lkey.rotate_right(8)
                && mpt::STATUS.get32(region) == VALID
                && mpt::PD.get32(region) == domain.pd
                && [mpt::REGION, mpt::BIND].iter().all(|field| field.is_set(region))
                && (!writes || mpt::LOCAL_WRITE.is_set(region))
                && end.is_some_and(|end| end <= mpt::LENGTH.get(region))
        };
        if !window_fits || length > 0 && !self.objects.mpts.get(region_index).is_some_and(region_fits) {
            return Err(REFUSED);
        }

        self.unbind_window(index);
        for (from, into) in [
            (bind::ATOMIC, mpt::ATOMIC),
            (bind::REMOTE_WRITE, mpt::REMOTE_WRITE),
            (bind::REMOTE_READ, mpt::REMOTE_READ),
            (bind::LKEY, mpt::LKEY),
            (bind::LENGTH, mpt::LENGTH),
        ] {
            into.set(&mut window, from.get(wqe));
        }
        mpt::START.set(&mut window, if is_zero_based { 0 } else { start });
        mpt::KEY.set(&mut window, rkey.rotate_right(8));
        mpt::QPN.set(&mut window, domain.qpn);
        mpt::STATUS.set(&mut window, VALID);
        self.objects.mpts.insert(index, window);
        if length > 0 {
            self.objects.bindings.insert(index, (region_index, start));
            self.count_windows(region_index, 1);
        }
        Ok(())
    }

    /// Does nothing unless the entry is a bound window.
    pub(super) fn unbind_window(&mut self, index: u32) {
        if let Some((region, _)) = self.objects.bindings.remove(&index) {
            self.count_windows(region, -1);
        }
    }

    fn count_windows(&mut self, region: u32, change: i32) {
        if let Some(region) = self.objects.mpts.get_mut(region) {
            let count = mpt::WINDOWS.get32(region).saturating_add_signed(change);
            mpt::WINDOWS.set(region, count);
        }
    }

    /// For an access that the window's own key, rights and bounds allow.
    pub(super) fn locate_in_window(&self, domain: Domain, window: &Mpt, segment: Segment) -> Checked<Place> {
        let serves = !mpt::BOUND_TO_QP.is_set(window) || mpt::QPN.get32(window) == domain.qpn;
        let binding = self.objects.bindings.get(&self.mpt_index(segment.lkey)).filter(|_| serves);
        let (_, start) = binding.ok_or(Failure::Code(syndrome::LOCAL_PROTECTION))?;
        let address = start + (segment.address - mpt::START.get(window));
        self.locate(domain, mpt::BIND, Segment { address, lkey: mpt::LKEY.get32(window), ..segment })
    }
}
