"""A figure that displays itself in a notebook. It has its own module because it imports matplotlib."""

from io import BytesIO

from matplotlib.figure import Figure


class NotebookFigure(Figure):
    """A `Figure` with a PNG representation. IPython displays a plain one only after pyplot is set up."""

    def _repr_png_(self) -> bytes:
        self.savefig(image := BytesIO(), format="png")
        return image.getvalue()
