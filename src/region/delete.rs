//! The hot path: deletes in as few commands as the topology allows, all on their way at once.

use std::sync::Arc;

use futures_util::future::try_join_all;
use redis::{Cmd, Pipeline};

use super::keys::Keys;
use super::link::Link;
use super::node::Node;
use super::routes::{Redirect, Slot, slot_of};
use crate::failure::Result;

/// Bounds how long one command keeps the server from its readers.
const KEYS_PER_REQUEST: usize = 1000;

/// The keys that one node of a cluster serves, ordered by slot.
struct Share<'a> {
    node: Arc<Node>,
    keys: Vec<(Slot, &'a [u8])>,
}

impl Link {
    /// Returns how many of the keys existed. After a failure any of them may still exist.
    ///
    /// A cluster takes one command for each slot, so a key costs less there the more keys a call has.
    pub async fn delete(&self, keys: Keys) -> Result<u64> {
        if self.is_cluster() {
            let shares = self.share_out(&keys);
            let requests = shares.iter().flat_map(|share| {
                share.keys.chunks(KEYS_PER_REQUEST).map(|keys| self.delete_by_slot(&share.node, keys))
            });
            return total(requests.collect()).await;
        }
        let node = self.routes(|routes| routes.owner(0).clone());
        let keys: Vec<&[u8]> = keys.iter().collect();
        total(keys.chunks(KEYS_PER_REQUEST).map(|keys| delete_at(&node, keys)).collect()).await
    }

    fn share_out<'a>(&self, keys: &'a Keys) -> Vec<Share<'a>> {
        let mut keys: Vec<_> = keys.iter().map(|key| (slot_of(key), key)).collect();
        keys.sort_unstable_by_key(|&(slot, _)| slot);
        let mut shares: Vec<Share> = Vec::new();
        self.routes(|routes| {
            for run in keys.chunk_by(|a, b| Arc::ptr_eq(routes.owner(a.0), routes.owner(b.0))) {
                let node = routes.owner(run[0].0);
                match shares.iter_mut().find(|share| Arc::ptr_eq(&share.node, node)) {
                    Some(share) => share.keys.extend_from_slice(run),
                    None => shares.push(Share { node: node.clone(), keys: run.to_vec() }),
                }
            }
        });
        shares
    }

    async fn delete_by_slot(&self, node: &Node, keys: &[(Slot, &[u8])]) -> Result<u64> {
        let groups: Vec<_> = keys.chunk_by(|a, b| a.0 == b.0).collect();
        let mut commands = Pipeline::with_capacity(groups.len());
        for group in &groups {
            commands.add_command(del(group.iter().map(|&(_, key)| key)));
        }
        let (mut removed, mut strays) = (0, Vec::new());
        for (reply, group) in node.send_all(&commands).await?.into_iter().zip(groups) {
            match Redirect::of(&reply, &node.place) {
                // In a moving slot each key is on one node or the other, so they have to go one by one.
                Some(_) => strays.extend(group.iter().map(|&(_, key)| self.delete_one(key))),
                None => removed += node.read::<u64>(reply)?,
            }
        }
        Ok(removed + total(strays).await?)
    }

    async fn delete_one(&self, key: &[u8]) -> Result<u64> {
        self.run(key, redis::cmd("DEL").arg(key)).await
    }
}

async fn delete_at(node: &Node, keys: &[&[u8]]) -> Result<u64> {
    let command = del(keys.iter().copied());
    node.ask(&command).await
}

fn del<'a>(keys: impl ExactSizeIterator<Item = &'a [u8]> + Clone) -> Cmd {
    let mut command = Cmd::with_capacity(1 + keys.len(), "DEL".len() + keys.clone().map(<[u8]>::len).sum::<usize>());
    command.arg("DEL");
    for key in keys {
        command.arg(key);
    }
    command
}

async fn total(requests: Vec<impl Future<Output = Result<u64>>>) -> Result<u64> {
    Ok(try_join_all(requests).await?.into_iter().sum())
}
