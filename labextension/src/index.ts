import {
  ILabShell,
  ILayoutRestorer,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin
} from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { INotebookTracker } from '@jupyterlab/notebook';
import { ISettingRegistry } from '@jupyterlab/settingregistry';
import { IStatusBar } from '@jupyterlab/statusbar';
import { ITranslator, nullTranslator } from '@jupyterlab/translation';

import { addCommands } from './commands';
import { COMMANDS, type IProps } from './components/common';
import { Front } from './views';
import { GpuModel } from './model';
import { GpuPanel } from './panel';
import { Server } from './server';
import { GpuStatus } from './status';

const PLUGIN = 'jupyter-gpumem:plugin';

async function followSettings(registry: ISettingRegistry, model: GpuModel): Promise<void> {
  const settings = await registry.load(PLUGIN);
  const apply = () => {
    model.settings = { ...model.settings, ...settings.composite };
    model.changed();
  };
  settings.changed.connect(apply);
  apply();
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: PLUGIN,
  description: "Shows what holds each notebook's GPU memory, and gets it back.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [
    ILabShell,
    ITranslator,
    ICommandPalette,
    IStatusBar,
    ISettingRegistry,
    ILayoutRestorer
  ],
  activate: (
    app: JupyterFrontEnd,
    notebooks: INotebookTracker,
    labShell: ILabShell | null,
    translator: ITranslator | null,
    palette: ICommandPalette | null,
    statusBar: IStatusBar | null,
    settings: ISettingRegistry | null,
    restorer: ILayoutRestorer | null
  ) => {
    const trans = (translator ?? nullTranslator).load('jupyter_gpumem');
    const model = new GpuModel(
      new Server(app.serviceManager.serverSettings),
      new Front(notebooks, labShell)
    );
    const props: IProps = { model, trans, run: (id, args) => void app.commands.execute(id, args) };

    const panel = new GpuPanel(props);
    app.shell.add(panel, 'right', { rank: 500 });
    restorer?.add(panel, panel.id);

    addCommands(app, props, panel.id);
    for (const command of Object.values(COMMANDS)) {
      palette?.addItem({ command, category: trans.__('GPU Memory') });
    }

    const item = new GpuStatus(props);
    model.hasStatusBar = !!statusBar;
    statusBar?.registerStatusItem(PLUGIN, {
      item,
      align: 'left',
      rank: 2,
      isActive: () => item.isActive,
      activeStateChanged: model.stateChanged
    });

    if (settings) {
      void followSettings(settings, model);
    }
  }
};

export default plugin;
