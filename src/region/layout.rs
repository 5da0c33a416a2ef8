//! Where a cluster's keys can be at one moment, by each primary's own word. Gossip is too slow for that.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use futures_util::future::try_join_all;

use super::address::Place;
use super::link::Link;
use super::node::Node;
use super::routes::{Routes, Slot};
use crate::failure::Result;

/// Two are equal only if no slot changed hands between them: a slot that left and came back shows in the epochs.
#[derive(PartialEq, Eq)]
pub(super) struct Layout(Vec<Claim>);

/// The `myself` line of CLUSTER NODES.
#[derive(Debug, PartialEq, Eq)]
struct Claim {
    place: Place,
    epoch: u64,
    slots: Vec<RangeInclusive<Slot>>,
    /// Slots whose keys are being moved, and where to.
    leaving: BTreeMap<Slot, Place>,
}

impl Link {
    pub(super) async fn layout(&self) -> Result<Layout> {
        self.refresh_slots().await?;
        let nodes = self.routes(Routes::primaries);
        Ok(Layout(try_join_all(nodes.iter().map(|node| Claim::ask(node))).await?))
    }
}

impl Layout {
    pub fn places(&self) -> impl Iterator<Item = &Place> {
        self.0.iter().map(|claim| &claim.place)
    }

    /// The nodes that may have keys of this slot, in the direction in which those travel.
    pub fn holders(&self, slot: Slot) -> Vec<&Place> {
        let mut owners: Vec<_> =
            self.0.iter().filter(|claim| claim.slots.iter().any(|run| run.contains(&slot))).collect();
        owners.sort_by_key(|claim| !claim.leaving.contains_key(&slot));
        owners.into_iter().flat_map(|claim| [Some(&claim.place), claim.leaving.get(&slot)]).flatten().collect()
    }
}

impl Claim {
    async fn ask(node: &Node) -> Result<Self> {
        let text: String = node.ask(redis::cmd("CLUSTER").arg("NODES")).await?;
        Self::parse(&node.place, &text).ok_or_else(|| node.unintelligible())
    }

    /// A line is `id ip:port@bus[,hostname] flags primary ping pong epoch link slot...`.
    fn parse(place: &Place, text: &str) -> Option<Self> {
        let lines: Vec<Vec<&str>> =
            text.lines().map(|line| line.split(' ').collect::<Vec<_>>()).filter(|line| line.len() >= 8).collect();
        let own = lines.iter().find(|line| line[2].split(',').any(|flag| flag == "myself"))?;
        // If this node goes by its announced name, so do the others: their certificates may list nothing else.
        let by_name = matches!(place, Place::Tcp { host, .. } if hostname(own[1]) == Some(host));
        let place_of = |id: &str| {
            let address = lines.iter().find(|line| line[0] == id)?[1];
            let (ip, port) = address.split_once('@')?.0.rsplit_once(':')?;
            Some(place.neighbour(hostname(address).filter(|_| by_name).unwrap_or(ip), port.parse().ok()?))
        };
        let mut claim =
            Self { place: place.clone(), epoch: own[6].parse().ok()?, slots: Vec::new(), leaving: BTreeMap::new() };
        for entry in &own[8..] {
            if let Some((slot, target)) = entry.trim_matches(['[', ']']).split_once("->-") {
                claim.leaving.insert(slot.parse().ok()?, place_of(target)?);
            } else if !entry.starts_with('[') {
                let (first, last) = entry.split_once('-').unwrap_or((entry, entry));
                claim.slots.push(first.parse().ok()?..=last.parse().ok()?);
            }
        }
        Some(claim)
    }
}

fn hostname(address: &str) -> Option<&str> {
    address.split(',').nth(1).filter(|name| !name.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leaving_slot_is_held_by_its_owner_and_then_by_its_target() {
        let text = "aa 10.0.0.1:7000@17000,a.cache myself,master - 0 0 4 connected 0-9 12 [3->-bb] [20-<-bb]\n\
                    bb 10.0.0.2:7001@17001,b.cache master - 0 0 5 connected 20\n";
        for (own, target) in [("10.0.0.1", "10.0.0.2:7001"), ("a.cache", "b.cache:7001")] {
            let place = Place::Tcp { host: own.into(), port: 7000 };
            let layout = Layout(vec![Claim::parse(&place, text).unwrap()]);
            let holders = |slot| layout.holders(slot).iter().map(ToString::to_string).collect::<Vec<_>>();
            assert_eq!(holders(3), [place.to_string(), target.into()]);
            assert_eq!(holders(12), [place.to_string()]);
            assert!(holders(20).is_empty());
        }
    }
}
