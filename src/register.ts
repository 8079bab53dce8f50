// For `node -r xds-mesh/register` and `import 'xds-mesh/register'`.
import { register } from './index';

register();
