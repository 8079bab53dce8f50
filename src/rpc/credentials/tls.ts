import { ChannelCredentials, type ChannelOptions, type experimental } from '@grpc/grpc-js';
import type { WatchedFiles } from '../../resources/model/tls';
import { readWatchedKeyPair, readWatchedRoots } from '../../security/certificates/parts';
import type { Environment } from '../../util/environment';
import { type Connect, PreparedCredentials } from './prepared';
import { connectToTarget } from './target-tls';

/** TLS from files that are replaced while we run (gRFC A65). */
export class ReloadingTlsCredentials extends PreparedCredentials {
  constructor(
    private readonly config: WatchedFiles,
    private readonly env: Environment,
  ) {
    super();
  }

  protected prepare(target: experimental.GrpcUri, options: ChannelOptions): Connect {
    const { config, env } = this;
    const reader = { now: env.clock.now(), log: env.log, isControlPlane: true };
    const ca = readWatchedRoots(config, reader)?.ca;
    const own = readWatchedKeyPair(config, reader)?.reveal();
    return connectToTarget(
      verify => ChannelCredentials.createSsl(ca, own?.key, own?.cert, verify),
      target,
      options,
    );
  }
}
