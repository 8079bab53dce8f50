import type { ServerConfig } from '../rpc/server-config';
import type { Log } from '../util/log';
import { quote } from '../util/text';
import { readCallCredentials } from './call-credentials';
import { readChannelCredentials } from './credentials';
import { Field } from './field';
import { readServerUri } from './server-uri';

/** A target that any control plane may name, and the credentials that go with it. */
export type AllowedService = Pick<ServerConfig, 'uri' | 'credentials' | 'callCredentials'>;

/** `allowed_grpc_services`, keyed by the exact `target_uri` that a resource must give. */
export function readAllowedServices(field: Field, log: Log): Map<string, AllowedService> {
  return new Map(
    Object.entries(field.object()).map(([target, value], index) => {
      // The target is not quoted until it is known to hold no password.
      const uri = readServerUri(new Field(target, `key ${index + 1} of ${field.path}`));
      const entry = new Field(value, `${field.path}[${quote(target)}]`);
      const credentials = readChannelCredentials(entry.get('channel_creds'), log);
      const callCredentials = readCallCredentials(entry.get('call_creds'), credentials, log);
      return [target, { uri, credentials, callCredentials }];
    }),
  );
}
