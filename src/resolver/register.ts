import { experimental } from '@grpc/grpc-js';
import { meshesInUse, setDefault } from '../client/default-client';
import { XdsClient } from '../client/xds-client';
import type { MeterProviderLike } from '../telemetry/metrics/open-telemetry';
import { checkMeterProvider } from '../telemetry/reporter';
import { XdsResolver } from './resolver';
import { registerScheme } from './scheme';

export interface RegisterOptions {
  /** By default, the first call makes a client from the bootstrap that the environment names. */
  readonly client?: XdsClient;
  /** An OpenTelemetry `MeterProvider` for the metrics of that client, whichever it is. */
  readonly meterProvider?: MeterProviderLike;
}

let servesStatus = false;

/** Teaches grpc-js the `xds:` scheme. Call it before making the channels that it is to apply to. */
export function register({ client, meterProvider }: RegisterOptions = {}): void {
  checkMeterProvider(meterProvider);
  registerScheme('xds', XdsResolver);
  setDefault(client && XdsClient.meshOf(client), meterProvider);
  // A service that was registered twice would make `addAdminServicesToServer` throw.
  if (!servesStatus) registerClientStatus();
  servesStatus = true;
}

function registerClientStatus(): void {
  type Csds = typeof import('../inspect/dump/client-scopes');
  const csds = (): Csds => require('../inspect/dump/client-scopes') as Csds;
  experimental.registerAdminService(
    () => csds().definition,
    () => csds().statusHandlers(meshesInUse),
  );
}
