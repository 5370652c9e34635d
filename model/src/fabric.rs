//! One or two cards, their cables and their clock.

use std::time::Duration;

use crate::administrator::Administrator;
use crate::device::Device;
use crate::observer::Sent;
use crate::options::{Fault, Options};
use crate::packet::{Body, Packet};
use crate::port::MANAGER_LID;
use crate::wire;

pub(crate) struct Fabric {
    pub devices: Vec<Device>,
    /// The built-in manager's.
    pub administrator: Option<Administrator>,
}

impl Fabric {
    pub fn new(options: &Options, cards: usize) -> Fabric {
        Fabric {
            devices: (0..cards).map(|index| Device::new(options, index)).collect(),
            administrator: options.manager.then(Administrator::default),
        }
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
        if let (Fault::RestartManager, Some(administrator)) = (fault, &mut self.administrator) {
            administrator.restart();
            self.devices
                .iter_mut()
                .flat_map(|device| &mut device.hca.node.ports)
                .for_each(|port| port.ask_to_reregister());
        }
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
            while let Some(fault) = self.devices[card].take_ready_fault() {
                self.inject(card, fault);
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
        if !carried || !port.fits(&packet) {
            port.discards += 1;
            return;
        }
        device.packets += 1;
        device.hca.log.tap.iter().for_each(|tap| {
            tap(Sent {
                port: route.port as u8 + 1,
                is_ethernet: route.frame.is_some(),
                bytes: &wire::encode(&packet),
            })
        });
        let is_raw = matches!(packet.body, Body::Raw);
        let stays = route.force_loopback || !is_raw && port.is_destination(route);
        if !stays {
            port.sent.count(&packet);
            device.link_bytes += packet.wire_bytes();
        }
        if device.loss > 0 && !route.is_management() && device.hca.rng.u8(..100) < device.loss {
            return;
        }
        if stays || route.is_multicast() && !is_raw {
            device.receive(&packet, true);
        }
        if let Some(administrator) =
            self.administrator.as_mut().filter(|_| route.destination_lid == MANAGER_LID)
        {
            let ports = self.devices.iter().flat_map(|device| &device.hca.node.ports);
            let answer = administrator.answer(&packet, &ports.collect::<Vec<_>>());
            answer.iter().for_each(|answer| self.devices[card].receive(answer, false));
        } else if !stays {
            let (far_card, far_port) = self.far_end(card, route.port);
            packet.route.port = far_port;
            self.devices[far_card].receive(&packet, false);
        }
    }
}
