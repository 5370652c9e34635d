//! One or two cards, their cables and their clock.

use std::time::Duration;

use crate::device::Device;
use crate::options::{Fault, Options};
use crate::packet::Packet;
use crate::wire;

pub(crate) struct Fabric {
    pub devices: Vec<Device>,
}

impl Fabric {
    pub fn new(options: &Options, cards: usize) -> Fabric {
        Fabric { devices: (0..cards).map(|index| Device::new(options, index)).collect() }
    }

    /// The card and the port at the other end of a port's cable.
    fn far_end(&self, card: usize, port: usize) -> (usize, usize) {
        if self.devices.len() == 1 { (card, 1 - port) } else { (1 - card, port) }
    }

    pub fn set_time(&mut self, now: Duration) {
        self.devices.iter_mut().for_each(|device| device.set_time(now));
    }

    pub fn inject(&mut self, card: usize, fault: Fault) {
        self.devices[card].inject(fault);
        if let Fault::Flap(number @ 1..=2) = fault {
            let (card, port) = self.far_end(card, usize::from(number) - 1);
            self.devices[card].inject(Fault::Flap(port as u8 + 1));
        }
    }

    /// When some card next has something to do.
    pub fn next_due(&self) -> Option<Duration> {
        self.devices.iter().filter_map(Device::next_due).min()
    }

    /// Does a bounded amount of what is due. Packets take no time, so none is left in flight.
    pub fn step(&mut self) {
        for card in 0..self.devices.len() {
            for port in 0..2 {
                let (far_card, far_port) = self.far_end(card, port);
                self.devices[card].hca.node.ports[port].neighbour =
                    self.devices[far_card].hca.node.ports[far_port].state;
            }
            self.devices[card].step();
            while let Some((card, packet)) = self.next_packet() {
                self.carry(card, packet);
            }
        }
    }

    fn next_packet(&mut self) -> Option<(usize, Packet)> {
        self.devices
            .iter_mut()
            .enumerate()
            .find_map(|(card, device)| Some((card, device.hca.outbox.pop_front()?)))
    }

    fn carry(&mut self, card: usize, mut packet: Packet) {
        let (device, route) = (&mut self.devices[card], &packet.route);
        let carried = device.carries(route);
        let port = &mut device.hca.node.ports[route.port];
        if !carried || packet.payload.len() > port.mtu() {
            port.discards += 1;
            return;
        }
        device.packets += 1;
        device.hca.log.tap.iter().for_each(|tap| tap(route.port, &wire::encode(&packet)));
        let stays = route.force_loopback || port.owns_lid(route.destination_lid);
        if !stays {
            port.sent.count(&packet);
        }
        if device.loss > 0 && !route.management && device.hca.rng.u8(..100) < device.loss {
            return;
        }
        if stays || route.is_multicast() {
            device.receive(&packet, true);
        }
        if !stays {
            let (far_card, far_port) = self.far_end(card, route.port);
            packet.route.port = far_port;
            self.devices[far_card].receive(&packet, false);
        }
    }
}
