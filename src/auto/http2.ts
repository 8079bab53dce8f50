// HTTP/2 and TLS put a socket of their own over one that has no descriptor, and its `unref` reaches
// nothing. An idle gRPC channel that a TCP proxy carries would keep the process alive for ever.
import { Socket } from 'node:net';
import { lazy } from '../util/descriptors';

/** Node's private names for what is beneath HTTP/2's socket, and beneath a TLS socket. */
type Layered = Socket & { stream?: unknown; _parent?: unknown };

const meshSockets = lazy(
  () => require('../upstream/mesh-socket') as typeof import('../upstream/mesh-socket'),
);

/** Has `ref` and `unref` pass down to a MeshSocket. */
export function forwardReferences(): void {
  for (const name of ['ref', 'unref'] as const) {
    const original = Reflect.get(Socket.prototype, name);
    Socket.prototype[name] = function (this: Layered): Socket {
      const beneath = this.stream ?? this._parent;
      if (beneath && beneath instanceof meshSockets().MeshSocket) beneath[name]();
      return original.call(this);
    };
  }
}
