RECIPES = ("published",)
