import { injectedHeaders } from '../client/management/header-file';
import type { HeaderFile } from '../resources/model/config-source';
import { messageOf } from '../util/errors';
import { fold, quote } from '../util/text';
import type { EnvoyConfig, UnreadableResource } from './envoy-config';
import { type Reading, Unreadable } from './envoy-fields';
import type { Field } from './field';

const TYPE_NAMES = {
  Listener: 'envoy.config.listener.v3.Listener',
  Cluster: 'envoy.config.cluster.v3.Cluster',
  Secret: 'envoy.extensions.transport_sockets.tls.v3.Secret',
};

export type StaticResources = Pick<
  EnvoyConfig,
  'staticListeners' | 'staticClusters' | 'staticSecrets' | 'injectedHeaders' | 'unreadable'
>;

/** `static_resources`. One that cannot be read is set aside, to fail only what needs it. */
export function readStaticResources(field: Field, reading: Reading): StaticResources {
  reading.only(field, 'listeners', 'clusters', 'secrets');
  const unreadable: UnreadableResource[] = [];
  const read = (label: UnreadableResource['label'], list: Field): Map<string, Uint8Array> => {
    const encoded = new Map<string, Uint8Array>();
    for (const [name, item] of byName(list.list(), label === 'Listener')) {
      const others = Object.entries(item.object()).filter(([key]) => fold(key) !== 'name');
      const json = { name, ...Object.fromEntries(others) };
      const bytes = reading.encode(TYPE_NAMES[label], item, json);
      if (bytes instanceof Unreadable) unreadable.push({ label, name, problem: bytes.problem });
      else encoded.set(name, bytes);
    }
    return encoded;
  };
  return {
    staticListeners: read('Listener', field.get('listeners')),
    staticClusters: read('Cluster', field.get('clusters')),
    staticSecrets: read('Secret', field.get('secrets')),
    injectedHeaders: new Map(
      field
        .get('clusters')
        .list()
        .map(cluster => [cluster.get('name').string(), readHeaders(cluster)]),
    ),
    unreadable,
  };
}

function readHeaders(cluster: Field): HeaderFile[] | string {
  try {
    return injectedHeaders(cluster);
  } catch (error) {
    return messageOf(error);
  }
}

function byName(items: readonly Field[], mayBeUnnamed: boolean): Map<string, Field> {
  const named = new Map<string, Field>();
  const unnamed: [number, Field][] = [];
  items.forEach((item, index) => {
    const field = item.get('name');
    const name = field.string();
    if (named.has(name)) throw field.error(`repeats ${quote(name)}`);
    if (name === '*') throw field.error('is "*", which stands for every resource');
    if (name) named.set(name, item);
    else if (mayBeUnnamed) unnamed.push([index, item]);
    else throw field.error('is required');
  });
  // Envoy gives such a Listener a random name, which nobody could dial.
  for (const [index, item] of unnamed) {
    const name = [addressOf(item), `listener_${index}`].find(name => name && !named.has(name));
    if (!name) throw item.get('name').error('is required');
    named.set(name, item);
  }
  return named;
}

function addressOf(listener: Field): string | undefined {
  const socket = listener.get('address').get('socket_address');
  const host = socket.get('address').value;
  const port = socket.get('port_value').value;
  if (typeof host !== 'string' || (typeof port !== 'number' && typeof port !== 'string')) return;
  return `${host.includes(':') ? `[${host}]` : host}:${port}`;
}
