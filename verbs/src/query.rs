//! What the device and its ports say about themselves, in the words of Linux's `mlx4_ib_query_device` and `_port`.

use std::ffi::c_int;

use mlx4_vfio::{Device, Error, Features, LinkLayer, PhysicalState, Port, RoceVersion};

use crate::abi;
use crate::context::Context;
use crate::errno::{EINVAL, Errno, Result, require};
use crate::handle::find;

fn cap_flags(device: &Device) -> u32 {
    const PORT_ACTIVE_EVENT: u32 = 1 << 10;
    const SYS_IMAGE_GUID: u32 = 1 << 11;
    const RC_RNR_NAK_GEN: u32 = 1 << 12;
    const CHANGE_PHY_PORT: u32 = 1 << 5;
    let caps = device.capabilities();
    let has = |feature| caps.features.contains(feature);
    // By their bits. Path migration and checksum offload are left out, since this library lacks them.
    let optional = [
        (1, has(Features::BAD_PKEY_COUNTER)),
        (2, has(Features::BAD_QKEY_COUNTER)),
        (6, has(Features::UD_PORT_CHECK)),
        (17, has(Features::MEMORY_WINDOWS)),
        (20, has(Features::XRC)),
        (21, caps.fast_registration),
        (if caps.type_2b_windows { 24 } else { 23 }, caps.type_2_windows),
    ];
    let always = CHANGE_PHY_PORT | PORT_ACTIVE_EVENT | SYS_IMAGE_GUID | RC_RNR_NAK_GEN;
    optional.into_iter().fold(always, |flags, (bit, is_set)| flags | u32::from(is_set) << bit)
}

pub fn device(context: usize) -> Result<abi::DeviceAttr> {
    /// A read's WQE may take only 512 bytes.
    const MAX_SGE_RD: u32 = 30;
    let context = find::<Context>(context)?;
    let (identity, caps, quotas) =
        (context.device.identity(), context.device.capabilities(), context.device.quotas());
    Ok(abi::DeviceAttr {
        fw_ver: [abi::text(&identity.firmware.to_string()), [0; _]],
        node_guid: identity.node_guid.to_be(),
        sys_image_guid: identity.system_image_guid.to_be(),
        max_mr_size: u64::MAX,
        page_size_cap: caps.min_page_size.wrapping_neg().into(),
        vendor_id: identity.vendor_oui,
        vendor_part_id: identity.device_id.into(),
        hw_ver: identity.hardware_version,
        max_qp: quotas.qps,
        max_qp_wr: caps.max_send_depth,
        device_cap_flags: cap_flags(&context.device),
        max_sge: caps.max_buffers,
        max_sge_rd: MAX_SGE_RD,
        max_cq: quotas.cqs,
        max_cqe: caps.max_cq_capacity,
        max_mr: quotas.regions,
        max_pd: quotas.pds,
        max_qp_rd_atom: quotas.reads_served,
        max_res_rd_atom: quotas.reads_served.saturating_mul(quotas.qps),
        max_qp_init_rd_atom: caps.max_requester_reads,
        atomic_cap: caps.features.contains(Features::ATOMICS).into(),
        max_mcast_grp: quotas.multicast_groups,
        max_mcast_qp_attach: quotas.multicast_members,
        max_total_mcast_qp_attach: quotas.multicast_groups.saturating_mul(quotas.multicast_members),
        max_ah: c_int::MAX as u32,
        max_srq: quotas.srqs,
        max_srq_wr: caps.max_srq_depth,
        max_srq_sge: caps.max_buffers.saturating_sub(1),
        max_pkeys: context.device.port(1)?.query()?.pkey_table_len,
        local_ca_ack_delay: caps.ack_delay,
        phys_port_cnt: caps.ports,
        ..Default::default()
    })
}

pub fn device_ex(context: usize) -> Result<abi::DeviceAttrEx> {
    let (orig_attr, context) = (device(context)?, find::<Context>(context)?);
    let clock = context.device.capabilities().timestamps.then(|| context.device.clock()).transpose()?;
    Ok(abi::DeviceAttrEx {
        completion_timestamp_mask: clock.map_or(0, |_| (1 << 48) - 1),
        hca_core_clock: clock.map_or(0, |clock| clock.khz.into()),
        device_cap_flags_ex: orig_attr.device_cap_flags.into(),
        max_cq_count: u16::MAX,
        max_cq_period: u16::MAX,
        phys_port_cnt_ex: orig_attr.phys_port_cnt.into(),
        orig_attr,
        ..Default::default()
    })
}

pub fn rt_values(context: usize, values: Option<&mut abi::Values>) -> Result<()> {
    const RAW_CLOCK: u32 = 1;
    let (context, values) = (find::<Context>(context)?, values.ok_or(EINVAL)?);
    require(values.comp_mask & !RAW_CLOCK == 0, EINVAL)?;
    if values.comp_mask == RAW_CLOCK {
        values.raw_clock = libc::timespec { tv_sec: 0, tv_nsec: context.device.clock()?.ticks as _ };
    }
    Ok(())
}

pub fn port_of(context: usize, number: impl TryInto<u8>) -> Result<Port> {
    Ok(find::<Context>(context)?.device.port(number.try_into().or(Err(EINVAL))?)?)
}

pub fn port(context: usize, number: u8) -> Result<abi::PortAttr> {
    const IP_BASED_GIDS: u32 = 1 << 26;
    const GRH_REQUIRED: u8 = 1;
    let info = port_of(context, number)?.query()?;
    let is_ethernet = info.link_layer == LinkLayer::Ethernet;
    let code_of = |value: f32, codes: &[(f32, u8)]| {
        codes.iter().find(|(known, _)| *known == value).map_or(1, |&(_, code)| code)
    };
    Ok(abi::PortAttr {
        state: info.state as u32,
        max_mtu: info.max_mtu.code().into(),
        active_mtu: info.active_mtu.code().into(),
        gid_tbl_len: info.gid_table_len.into(),
        port_cap_flags: if is_ethernet { IP_BASED_GIDS } else { info.capability_mask },
        max_msg_sz: find::<Context>(context)?.device.capabilities().max_message_bytes,
        bad_pkey_cntr: info.bad_pkeys.into(),
        qkey_viol_cntr: info.bad_qkeys.into(),
        pkey_tbl_len: info.pkey_table_len,
        lid: info.lid,
        sm_lid: info.manager_lid,
        lmc: info.lmc,
        max_vl_num: info.max_vl_num,
        sm_sl: info.manager_service_level,
        subnet_timeout: info.subnet_timeout,
        init_type_reply: info.init_type_reply,
        active_width: code_of(info.width.into(), &[(4.0, 2), (8.0, 4), (12.0, 8), (2.0, 16)]),
        active_speed: code_of(
            info.lane_gbps,
            &[(5.0, 2), (10.0, if info.is_fdr10 { 8 } else { 4 }), (14.0, 16)],
        ),
        phys_state: PhysicalState::code(info.physical_state),
        link_layer: if is_ethernet { 2 } else { 1 },
        flags: if is_ethernet { GRH_REQUIRED } else { 0 },
    })
}

// The types of GID.
const IB: u32 = 0;
const ROCE_V1: u32 = 1;
pub const ROCE_V2: u32 = 2;

/// `None` for an empty entry.
fn gid_at(port: &Port, index: u8) -> Result<Option<abi::GidEntry>> {
    let found = match port.link_layer() {
        LinkLayer::Ethernet => port
            .roce_address(index)
            .map(|address| (address.gid, if address.version == RoceVersion::V2 { ROCE_V2 } else { ROCE_V1 })),
        _ => port.gid(index).map(|gid| (gid, IB)),
    };
    let (gid_index, port_num) = (index.into(), port.number().into());
    match found {
        Ok((gid, gid_type)) => {
            Ok(Some(abi::GidEntry { gid: abi::Gid(gid.0), gid_index, port_num, gid_type, ndev_ifindex: 0 }))
        }
        Err(Error::Port { .. }) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Those that are in use. Each is asked for only when it is reached.
pub fn gids(port: Port) -> Result<impl Iterator<Item = Result<abi::GidEntry>>> {
    Ok((0..port.query()?.gid_table_len as u8).filter_map(move |index| gid_at(&port, index).transpose()))
}

pub fn gid(context: usize, port: u8, index: c_int, into: Option<&mut abi::Gid>) -> Result<()> {
    *into.ok_or(EINVAL)? = gid_at(&port_of(context, port)?, index.try_into()?)?.unwrap_or_default().gid;
    Ok(())
}

/// It says 1 for version 2 of RoCE, and 0 for the rest.
pub fn gid_type(context: usize, port: u8, index: u32, into: Option<&mut u32>) -> Result<()> {
    let entry = gid_at(&port_of(context, port)?, index.try_into()?)?;
    *into.ok_or(EINVAL)? = entry.is_some_and(|entry| entry.gid_type == ROCE_V2).into();
    Ok(())
}

pub fn gid_ex(
    context: usize,
    port: u32,
    index: u32,
    into: Option<&mut abi::GidEntry>,
    flags: u32,
    size: usize,
) -> Result<()> {
    require(flags == 0 && size >= size_of::<abi::GidEntry>(), EINVAL)?;
    *into.ok_or(EINVAL)? =
        gid_at(&port_of(context, port)?, index.try_into()?)?.ok_or(Errno(libc::ENODATA))?;
    Ok(())
}

pub fn gid_table(context: usize) -> Result<Vec<abi::GidEntry>> {
    let mut entries = Vec::new();
    for port in 1..=find::<Context>(context)?.device.capabilities().ports {
        entries.extend(gids(port_of(context, port)?)?);
    }
    entries.into_iter().collect()
}

fn pkeys(context: usize, port: u8) -> Result<Vec<u16>> {
    const DEFAULT_PKEY: u16 = 0xffff;
    let port = port_of(context, port)?;
    Ok(if port.link_layer() == LinkLayer::Ethernet { vec![DEFAULT_PKEY] } else { port.pkeys()? })
}

pub fn pkey(context: usize, port: u8, index: c_int, into: Option<&mut u16>) -> Result<()> {
    *into.ok_or(EINVAL)? = pkeys(context, port)?.get(usize::try_from(index)?).ok_or(EINVAL)?.to_be();
    Ok(())
}

pub fn pkey_index(context: usize, port: u8, pkey: u16) -> Result<c_int> {
    let index = pkeys(context, port)?.iter().position(|&known| known == u16::from_be(pkey));
    Ok(index.ok_or(Errno(libc::ENOENT))? as c_int)
}
