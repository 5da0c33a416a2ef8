// A reader that follows docs/leases.md.
//
//     node reader.mjs REDIS_URL KEY COMMAND...
//
// prints the key's value. On a miss it runs COMMAND, which stands for a query and must print JSON or nothing.

import { execFile } from "node:child_process";
import { randomBytes } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";

import { createClient } from "redis";

const LEASE_MS = "5000"; // Not renewed here, so a slower load is served but not stored.
const WAIT_MS = 2_000;
const TTL_MS = 300_000;
const MISS_TTL_MS = 10_000;
const SWAP = `
if redis.call('GETRANGE', KEYS[1], 0, #ARGV[1] - 1) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3]) return 1`;

/** @typedef {{ sendCommand(words: string[]): Promise<string | null> }} Client */

const nonce = () => randomBytes(16).toString("hex");

/**
 * Gives { value } for a hit. Otherwise it has taken the lease, or waited for it in vain.
 * @param {Client} client
 * @param {string} key
 * @param {string} lease
 */
async function claim(client, key, lease) {
  const deadline = Date.now() + WAIT_MS;
  let stored = await client.sendCommand(["GET", key]);
  while (stored === null || stored.startsWith("lease:")) {
    if (Date.now() > deadline) return;
    if (stored !== null) await sleep(20);
    stored = await client.sendCommand(["SET", key, lease, "PX", LEASE_MS, "NX", "GET"]);
    if (stored === null) return;
  }
  try {
    return { value: JSON.parse(/^value:[^:]*:\d+:\d+:(.*)$/s.exec(stored)?.[1] ?? "") };
  } catch {
    await client.sendCommand(["SET", key, lease, "PX", LEASE_MS]); // It was garbage.
  }
}

/**
 * @param {Client} client
 * @param {string} key
 * @param {() => Promise<unknown>} load
 */
async function get(client, key, load) {
  const lease = `lease:${nonce()}`;
  const hit = await claim(client, key, lease).catch(() => undefined);
  if (hit) return hit.value;

  // If the lease is another's, the swap below does nothing.
  const began = Date.now();
  const value = await load();
  const ttl = Math.round((value === null ? MISS_TTL_MS : TTL_MS) * (1 - Math.random() / 10));
  const entry = `value:${nonce()}:${Date.now() + ttl}:${Date.now() - began + 1}:${JSON.stringify(value)}`;
  await client.sendCommand(["EVAL", SWAP, "1", key, lease, entry, String(ttl)]).catch(() => undefined);
  return value;
}

const [url, key, program, ...args] = process.argv.slice(2);
const client = createClient({ url, socket: { reconnectStrategy: false } }).on("error", () => {});
await client.connect().catch(() => undefined);
const load = async () => JSON.parse((await promisify(execFile)(program, args)).stdout || "null");
console.log(JSON.stringify(await get(client, key, load)));
if (client.isOpen) client.destroy();
