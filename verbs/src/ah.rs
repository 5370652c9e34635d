//! Address handles.

use mlx4_vfio::{AddressConfig, AddressHandle, Gid, GlobalRoute, Grh, raw};

use crate::abi;
use crate::context::Context;
use crate::errno::{EINVAL, Result};
use crate::handle::{Held, Kind, Tag, find, publish};
use crate::mr::Pd;
use crate::query::port_of;

pub struct Ah {
    pub handle: AddressHandle,
    _pd: Held<Pd>,
}

impl Kind for Ah {
    const TAG: Tag = Tag::Ah;
    type Public = abi::Ah;
    type Hot = ();
}

pub fn route_of(attr: &abi::AhAttr) -> Option<GlobalRoute> {
    let abi::GlobalRoute { dgid, flow_label, sgid_index, hop_limit, traffic_class } = attr.grh;
    let route = || GlobalRoute::to(Gid(dgid.0)).source_index(sgid_index).hop_limit(hop_limit);
    (attr.is_global != 0).then(|| route().traffic_class(traffic_class).flow_label(flow_label))
}

pub fn create_ah(pd: usize, attr: Option<&abi::AhAttr>) -> Result<usize> {
    let (pd, attr) = (Held::of(find::<Pd>(pd)?), attr.ok_or(EINVAL)?);
    let config =
        AddressConfig::to(attr.dlid).port(attr.port_num).service_level(attr.sl).global_route(route_of(attr));
    let handle =
        raw::address_handle(&pd.pd, config.static_rate(attr.static_rate).path_bits(attr.src_path_bits))?;
    let public = abi::Ah { context: pd.context, pd: pd.address(), handle: 0 };
    Ok(publish(pd.context, public, Ah { handle, _pd: pd }).address())
}

/// The way back to a datagram's sender.
fn reply_to(
    context: usize,
    port_num: u8,
    wc: &abi::Wc,
    header: Option<&[u8; Grh::BYTES]>,
) -> Result<abi::AhAttr> {
    let attr = abi::AhAttr {
        dlid: wc.slid,
        sl: wc.sl,
        src_path_bits: wc.dlid_path_bits,
        port_num,
        ..Default::default()
    };
    if wc.wc_flags & abi::wc::GRH == 0 {
        return Ok(attr);
    }
    let route = Grh::parse(header.ok_or(EINVAL)?).ok_or(EINVAL)?.route_back(&port_of(context, port_num)?)?;
    let GlobalRoute { gid, source_index: sgid_index, hop_limit, traffic_class, flow_label, .. } = route;
    let grh = abi::GlobalRoute { dgid: abi::Gid(gid.0), flow_label, sgid_index, hop_limit, traffic_class };
    Ok(abi::AhAttr { grh, is_global: 1, ..attr })
}

pub fn init_ah_from_wc(
    context: usize,
    port: u8,
    wc: Option<&abi::Wc>,
    header: Option<&[u8; Grh::BYTES]>,
    into: Option<&mut abi::AhAttr>,
) -> Result<()> {
    *into.ok_or(EINVAL)? = reply_to(context, port, wc.ok_or(EINVAL)?, header)?;
    Ok(())
}

pub fn create_ah_from_wc(
    pd: usize,
    wc: Option<&abi::Wc>,
    header: Option<&[u8; Grh::BYTES]>,
    port: u8,
) -> Result<usize> {
    create_ah(pd, Some(&reply_to(find::<Pd>(pd)?.context, port, wc.ok_or(EINVAL)?, header)?))
}

pub fn resolve_eth_l2(
    context: usize,
    attr: Option<&abi::AhAttr>,
    mac: Option<&mut [u8; 6]>,
    vlan: Option<&mut u16>,
) -> Result<()> {
    const NO_VLAN: u16 = 0xffff;
    let attr = attr.ok_or(EINVAL)?;
    let hop = raw::next_hop(&find::<Context>(context)?.device, attr.port_num, route_of(attr).ok_or(EINVAL)?)?
        .ok_or(EINVAL)?;
    *mac.ok_or(EINVAL)? = hop.0.0;
    vlan.into_iter().for_each(|vlan| *vlan = hop.1.unwrap_or(NO_VLAN));
    Ok(())
}
