// The Client Status Discovery Service (gRFC A40).
import type * as grpc from '@grpc/grpc-js';
import { status } from '@grpc/grpc-js';
import { runInSlices } from '../../util/clock';
import { messageOf } from '../../util/errors';
import { fieldsAt, flagAt } from '../../wire/fields';
import type { ClientStatus } from './response';

const NODE_MATCHERS = 1;
const EXCLUDE_RESOURCE_CONTENTS = 3;

const same = (bytes: Buffer): Buffer => bytes;

function method(name: string, streams: boolean): grpc.MethodDefinition<Buffer, Buffer> {
  return {
    path: `/envoy.service.status.v3.ClientStatusDiscoveryService/${name}`,
    requestStream: streams,
    responseStream: streams,
    requestSerialize: same,
    requestDeserialize: same,
    responseSerialize: same,
    responseDeserialize: same,
  };
}

export const definition: grpc.ServiceDefinition = {
  FetchClientStatus: method('FetchClientStatus', false),
  StreamClientStatus: method('StreamClientStatus', true),
};

export function createHandlers(
  clients: () => Iterable<ClientStatus>,
): grpc.UntypedServiceImplementation {
  function* steps(request: Buffer, done: grpc.sendUnaryData<Buffer>): Generator<void> {
    if (fieldsAt(request, NODE_MATCHERS).length > 0) {
      const details = 'node_matchers are not supported: this process reports only on itself';
      return done({ code: status.INVALID_ARGUMENT, details });
    }
    let response: Buffer;
    try {
      const { encodeStatus } = require('./response') as typeof import('./response');
      response = yield* encodeStatus(clients(), !flagAt(request, EXCLUDE_RESOURCE_CONTENTS));
    } catch (error) {
      return done({ code: status.INTERNAL, details: messageOf(error) });
    }
    done(null, response);
  }
  const answer = (
    call: { cancelled: boolean },
    request: Buffer,
    done: grpc.sendUnaryData<Buffer>,
  ): void =>
    runInSlices(
      steps(request, done),
      () => !call.cancelled,
      () => undefined,
    );

  return {
    FetchClientStatus: (
      call: grpc.ServerUnaryCall<Buffer, Buffer>,
      done: grpc.sendUnaryData<Buffer>,
    ) => answer(call, call.request, done),

    /** It takes one request at a time, so that a caller that does not read makes nothing pile up. */
    StreamClientStatus(call: grpc.ServerDuplexStream<Buffer, Buffer>) {
      let busy = false;
      call.on('data', (request: Buffer) => {
        busy = true;
        call.pause();
        answer(call, request, (error, response) => {
          if (!response) return void call.emit('error', error);
          call.write(response, () => {
            busy = false;
            if (call.readableEnded) call.end();
            else call.resume();
          });
        });
      });
      call.on('end', () => {
        if (!busy) call.end();
      });
    },
  };
}
