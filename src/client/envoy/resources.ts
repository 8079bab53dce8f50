// RENAME: the provider can make watchers/envoy/resources.ts's class itself.
import type { EnvoyConfig } from '../../bootstrap/envoy-config';
import { StaticSource } from '../../sources/static';
import { EnvoyResources as Base } from '../../watchers/envoy/resources';
import type { Resources } from '../../watchers/store/store';
import type { Mesh } from '../mesh';
import type { XdsProvider } from '../xds-provider';

export class EnvoyResources extends Base {
  constructor(config: EnvoyConfig, dynamic: Resources, mesh: Mesh) {
    const { context, sources, env } = mesh.provider as XdsProvider;
    super(config, dynamic, context, statics => sources.addStatic(new StaticSource(statics, env)));
  }
}
