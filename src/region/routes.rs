//! Which node serves which slot.

use std::sync::Arc;

use redis::{FromRedisValue, Value};

use super::address::{Members, Place};
use super::node::{Dialer, Node};
use crate::failure::{Failure, Result};

pub(super) type Slot = u16;
pub(super) const SLOTS: Slot = 16384;

pub(super) fn slot_of(key: &[u8]) -> Slot {
    let tag = key.iter().position(|&byte| byte == b'{').and_then(|open| {
        let rest = &key[open + 1..];
        rest.iter().position(|&byte| byte == b'}').filter(|&length| length > 0).map(|length| &rest[..length])
    });
    crc16::State::<crc16::XMODEM>::calculate(tag.unwrap_or(key)) % SLOTS
}

/// A run of slots with one owner; both ends are included.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Span {
    first: Slot,
    last: Slot,
    owner: Place,
    id: String,
}

pub(super) async fn ask_spans(node: &Node) -> Result<Vec<Span>> {
    let rows: Vec<Vec<Value>> = node.ask(redis::cmd("CLUSTER").arg("SLOTS")).await?;
    let spans: Option<Vec<Span>> = rows.iter().map(|row| Span::parse(&node.place, row)).collect();
    match spans {
        None => Err(node.unintelligible()),
        Some(spans) if spans.is_empty() => Err(node.blame(
            Failure::passing("it knows no owner for any slot").fix("join it to a cluster, or name another node"),
        )),
        Some(mut spans) => {
            spans.sort_unstable();
            Ok(spans)
        }
    }
}

impl Span {
    fn parse(asked: &Place, row: &[Value]) -> Option<Self> {
        let [first, last, Value::Array(primary), ..] = row else { return None };
        let [host, port, rest @ ..] = &primary[..] else { return None };
        let number = |value| u16::from_redis_value_ref(value).ok();
        let text = |value| String::from_redis_value_ref(value).unwrap_or_default();
        let (owner, id) = (asked.neighbour(&text(host), number(port)?), rest.first().map(text).unwrap_or_default());
        let span = Self { first: number(first)?, last: number(last)?, owner, id };
        (span.first <= span.last && span.last < SLOTS).then_some(span)
    }
}

/// A single server is the one node here, and owns everything.
pub(super) struct Routes {
    dialer: Arc<Dialer>,
    /// Never empty.
    nodes: Vec<Arc<Node>>,
    /// For each slot an index into `nodes`. A slot without an owner goes to the first, which says what is wrong.
    owners: Vec<u16>,
    spans: Vec<Span>,
    /// Counts the times that slots were seen to move.
    pub moves: u64,
}

impl Routes {
    pub fn to(place: Place, dialer: Arc<Dialer>) -> Self {
        let nodes = vec![Node::new(place, dialer.clone())];
        Self { dialer, nodes, owners: vec![0; SLOTS.into()], spans: Vec::new(), moves: 0 }
    }

    pub fn owner(&self, slot: Slot) -> &Arc<Node> {
        &self.nodes[usize::from(self.owners[usize::from(slot)])]
    }

    /// The nodes that own slots, ordered by place.
    pub fn primaries(&self) -> Vec<Arc<Node>> {
        let owning =
            |node: &&Arc<Node>| self.spans.is_empty() || self.spans.iter().any(|span| span.owner == node.place);
        let mut primaries: Vec<_> = self.nodes.iter().filter(owning).cloned().collect();
        primaries.sort_by(|a, b| a.place.cmp(&b.place));
        primaries
    }

    pub fn members(&self) -> Members {
        self.spans.iter().map(|span| (span.id.clone(), span.owner.clone())).collect()
    }

    pub fn node_at(&mut self, place: &Place) -> Arc<Node> {
        let index = self.index_of(place);
        self.nodes[usize::from(index)].clone()
    }

    pub fn reassign(&mut self, slot: Slot, owner: &Place) {
        self.owners[usize::from(slot)] = self.index_of(owner);
    }

    /// Takes a node's word for all slots, and lets go of the nodes that own none any more.
    pub fn adopt(&mut self, spans: Vec<Span>) {
        if spans != self.spans {
            self.moves += 1;
            self.nodes.retain(|node| spans.iter().any(|span| span.owner == node.place));
        }
        self.owners.fill(0);
        for span in &spans {
            let owner = self.index_of(&span.owner);
            self.owners[span.first.into()..=span.last.into()].fill(owner);
        }
        self.spans = spans;
    }

    /// The first of `{0}`, `{1}`, ... that this node serves. Unlike its lowest or highest slot, that seldom changes
    /// while a range of slots is moved.
    pub fn hash_tag(&self, place: &Place) -> Option<String> {
        /// The numbers below this reach every slot.
        const TAGS: u32 = 110_000;
        let tag = (0..TAGS).find(|tag| self.owner(slot_of(tag.to_string().as_bytes())).place == *place)?;
        Some(format!(":{{{tag}}}"))
    }

    fn index_of(&mut self, place: &Place) -> u16 {
        let known = self.nodes.iter().position(|node| node.place == *place);
        known.unwrap_or_else(|| {
            self.nodes.push(Node::new(place.clone(), self.dialer.clone()));
            self.nodes.len() - 1
        }) as u16
    }
}

/// A cluster node's answer to a command that it cannot serve now.
pub(super) enum Redirect {
    Moved(Place),
    /// The slot is on its way there, and this key is no longer here.
    Ask(Place),
    /// The command's keys are split between two nodes.
    TryAgain,
}

impl Redirect {
    pub fn of(reply: &Value, from: &Place) -> Option<Self> {
        let Value::ServerError(error) = reply else { return None };
        let target = || from.neighbour_at(error.details()?.split_once(' ')?.1);
        match error.code() {
            "MOVED" => target().map(Self::Moved),
            "ASK" => target().map(Self::Ask),
            "TRYAGAIN" => Some(Self::TryAgain),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::slot_of;

    #[test]
    fn a_key_hashes_by_its_first_tag_that_is_not_empty() {
        assert_eq!(slot_of(b"123456789"), 0x31C3);
        assert_eq!(slot_of(b"cart:{42}:{7}"), slot_of(b"42"));
        assert_eq!(slot_of(b"a{{b}}"), slot_of(b"{b"));
        assert_ne!(slot_of(b"a{}{b}"), slot_of(b"b"));
    }
}
