//! How `librdmacm` names services and hosts (InfiniBand, annex 11).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// A family of port numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PortSpace {
    /// `RDMA_PS_TCP`, for RC.
    Tcp = 0x106,
    /// `RDMA_PS_UDP`, for datagrams.
    Udp = 0x111,
    /// `RDMA_PS_IB`, for any transport. XRC needs it.
    Ib = 0x13f,
}

impl PortSpace {
    /// The Q_Key of librdmacm's datagrams.
    pub const QKEY: u32 = 0x0123_4567;

    /// The service that a port number stands for.
    pub fn service(self, port: u16) -> u64 {
        (self as u64) << 16 | u64::from(port)
    }
}

/// What starts the private data of a request to such a service. Linux takes the request only if `destination` is an
/// address of its IPoIB interface on that port, and it has a route to `source` there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpHeader {
    /// The active end.
    pub source: SocketAddr,
    /// The passive one.
    pub destination: IpAddr,
}

impl IpHeader {
    /// Its size. A program's own data follows.
    pub const BYTES: usize = 36;

    /// The header and then `data`. If only one address is IPv4, it goes as a mapped one.
    pub fn encode(&self, data: &[u8]) -> Vec<u8> {
        let addresses = [self.source.ip(), self.destination];
        let is_ipv4 = addresses.iter().all(IpAddr::is_ipv4);
        let [source, destination] = addresses.map(|address| match address {
            IpAddr::V4(address) if is_ipv4 => u128::from(address.to_bits()).to_be_bytes(),
            other => mlx4_vfio::Gid::from(other).0,
        });
        [
            &[0, if is_ipv4 { 0x40 } else { 0x60 }][..],
            &self.source.port().to_be_bytes(),
            &source,
            &destination,
            data,
        ]
        .concat()
    }

    /// Splits a request's private data. `None` if it starts with no such header.
    pub fn parse(private_data: &[u8]) -> Option<(Self, &[u8])> {
        let (&[version, family, high, low], rest) = private_data.split_first_chunk()?;
        let (source, rest) = rest.split_first_chunk()?;
        let (destination, rest) = rest.split_first_chunk()?;
        let address = |&bytes: &[u8; 16]| match (version >> 4, family >> 4) {
            (0, 4) => Some(Ipv4Addr::from_bits(u128::from_be_bytes(bytes) as u32).into()),
            (0, 6) => Some(IpAddr::from(Ipv6Addr::from(bytes))),
            _ => None,
        };
        let source = SocketAddr::new(address(source)?, u16::from_be_bytes([high, low]));
        Some((Self { source, destination: address(destination)? }, rest))
    }
}
