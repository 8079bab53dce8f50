// Takes a connection through its chain's network filters, which see it as a request with nothing in it.
import { type ActiveFilter, FilterRunner } from './runner';
import { HeaderList } from '../routing/http-headers';
import type { Peer } from '../routing/request';
import type { StreamRequest } from '../routing/stream';
import type { Environment } from '../util/environment';

const none = (): undefined => undefined;

export function connectionRequest(peer: Peer | undefined): StreamRequest {
  return {
    isConnection: true,
    isGrpc: false,
    path: '',
    search: '',
    peer,
    headers: new HeaderList(),
    header: none,
    firstHeader: none,
    queryParameter: none,
  };
}

export function connectionRunner(
  peer: Peer | undefined,
  filters: readonly ActiveFilter[],
  env: Environment,
): FilterRunner {
  const runner = new FilterRunner(connectionRequest(peer), undefined, filters, env);
  peer?.metadata?.forEach((value, namespace) => runner.metadata.set(namespace, value));
  return runner;
}
