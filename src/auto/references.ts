// HTTP/2 and TLS put a socket of their own over one that has no descriptor, and its `unref` reaches
// nothing. A MeshSocket never has one, and any socket lacks one while the mesh is asked about it, so
// an idle session or gRPC channel would keep the process alive for ever.
import { Socket } from 'node:net';

/** Node's private names for what is beneath HTTP/2's socket, and beneath a TLS socket. */
type Layered = Socket & { stream?: unknown; _parent?: unknown };

/** Has `ref` and `unref` pass down to the socket beneath. */
export function forwardReferences(): void {
  for (const name of ['ref', 'unref'] as const) {
    const original = Reflect.get(Socket.prototype, name);
    Socket.prototype[name] = function (this: Layered): Socket {
      const beneath = this.stream ?? this._parent;
      if (beneath instanceof Socket && !beneath.destroyed) beneath[name]();
      return original.call(this);
    };
  }
}
