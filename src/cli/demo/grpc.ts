// The demo's gRPC backends and callers: ordinary grpc-js, which knows nothing of xDS but the
// target.
import { promisify } from 'node:util';
import * as grpc from '@grpc/grpc-js';
import { DEADLINE_MS, type Backend, type Caller } from './traffic';

const METHOD = '/demo.Shop/WhoAnswers';

const encode = (text: string): Buffer => Buffer.from(text);
const decode = (bytes: Buffer): string => bytes.toString();

/** A server on loopback that answers every call with its name. */
export async function startGrpcBackend(name: string): Promise<Backend> {
  const server = new grpc.Server();
  const answer: grpc.handleUnaryCall<string, string> = (_call, reply) => reply(null, name);
  server.register(METHOD, answer, encode, decode, 'unary');
  const bind = promisify(server.bindAsync.bind(server));
  const port = await bind('127.0.0.1:0', grpc.ServerCredentials.createInsecure());
  return { address: `127.0.0.1:${port}`, close: () => server.forceShutdown() };
}

export function grpcCaller(target: string): Caller {
  // A retry could hide a failure.
  const client = new grpc.Client(target, grpc.credentials.createInsecure(), {
    'grpc.enable_retries': 0,
  });
  return {
    call: () =>
      new Promise(resolve => {
        const options = { deadline: Date.now() + DEADLINE_MS };
        client.makeUnaryRequest(METHOD, encode, decode, 'hello', options, (error, name) =>
          resolve(error ?? name ?? ''),
        );
      }),
    close: () => client.close(),
  };
}
