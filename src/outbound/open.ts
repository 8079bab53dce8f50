// What `connect` does, which is kept off the main entry's start-up.
import { lookup } from 'node:dns/promises';
import { Socket } from 'node:net';
import { addAbortSignal } from 'node:stream';
import { meshOrDefault } from '../client/default-client';
import { canonicalHost, parseHostPort } from '../resources/address';
import { UNINSPECTED } from '../resources/listener/chain-match';
import type { Destination, Dialled } from '../resources/model/destination';
import { parseTargetName } from '../resources/target-name';
import { MeshSocket } from '../upstream/mesh-socket';
import { direct } from '../util/direct';
import { XdsError } from '../util/errors';
import { Outbound } from '.';
import type { ConnectOptions } from './connect';

/** It is as long as a request waits for its routes. */
const WAIT_MS = 60_000;

export function open(text: string, options: ConnectOptions): Socket {
  const { client, signal, timeout, allowHalfOpen = false } = options;
  const mesh = meshOrDefault(client);
  const target = parseTargetName(text.replace(/^linkerd:\/\/\//, ''));
  const { host = target.name, port = 0 } = parseHostPort(target.name) ?? {};
  const resolve = async (): Promise<string[]> => {
    const found = await lookup(host, direct({ all: true } as const)).catch(() => []);
    return found.map(({ address }) => canonicalHost(address));
  };
  const dialled: Dialled = { host, port, target, resolve };
  const dial = (): Socket => new Socket({ allowHalfOpen: true }).connect(direct({ host, port }));
  // The caller has asked for the mesh, so a target that it does not know is still put to it.
  const asTcp: Destination = {
    inspection: undefined,
    route: () => ({ kind: 'tcp', target: { ...target, connection: UNINSPECTED } }),
  };
  const outbound = Outbound.of(mesh);
  const socket = new MeshSocket({ allowHalfOpen });
  if (timeout !== undefined) socket.setTimeout(timeout);
  socket.reopen = () => {
    socket.open({ remoteAddress: host, remotePort: port });
    if (signal && addAbortSignal(signal, socket).destroyed) return;
    outbound.find(dialled, socket, WAIT_MS, found => {
      if (found instanceof XdsError) socket.fail(found);
      else outbound.carry(socket, found === 'outside' ? asTcp : found, dial);
    });
  };
  socket.reopen();
  return socket;
}
